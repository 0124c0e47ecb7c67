// Modules with no counterpart. Those that the user pairs make a file for --mapping.
import { useMemo, useState } from "preact/hooks";
import { go, useAddress } from "../address";
import { download } from "../data";
import { Button } from "../parts/frame";
import { Rows } from "../parts/Rows";
import { index, NONE, SIDES, type Step } from "./model";
import { openModule, type Selection } from "./selection";

type Pair = [ours: string, theirs: string];

export const unpaired = (step: Step) =>
  step.sides.map(({ calls, counterpart }) =>
    [...calls.modules.keys()].filter((at) => !counterpart.has(at)),
  );

function pairsIn(text = "[]"): Pair[] {
  try {
    return JSON.parse(text).filter(
      ([ours, theirs]: unknown[]) => typeof ours === "string" && typeof theirs === "string",
    );
  } catch {
    return []; // an address that was cut short
  }
}

export function Pairing({ step, selection }: { step: Step; selection: Selection }) {
  const pairs = pairsIn(useAddress().text("pairs"));
  const lonely = useMemo(() => unpaired(step), [step]);
  const [chosen, setChosen] = useState([NONE, NONE]);
  const path = (side: number, module: number) => step.sides[side].calls.modules[module].path;
  const left = lonely.map((own, side) =>
    own.filter((at) => !pairs.some((pair) => pair[side] === path(side, at))),
  );
  const keep = (kept: Pair[]) => go({ pairs: kept.length ? JSON.stringify(kept) : null });
  const canPair = left.every((own, side) => own.includes(chosen[side]));
  const save = () => {
    // A JSON string is a YAML string too, whatever it holds.
    const entries = new Map([...(index.mapping ?? []), ...pairs]);
    const lines = [...entries].map(
      (pair) => `${pair.map((name) => JSON.stringify(name)).join(": ")}\n`,
    );
    download("mapping.yaml", new Blob(lines));
  };
  return (
    <div class="pairing">
      {left.map((own, side) => (
        <>
          <h3>Only in the {SIDES[side]}</h3>
          <Rows
            label={`Only in the ${SIDES[side]}`}
            length={own.length}
            height={24}
            chosen={own.indexOf(chosen[side])}
            row={(place) => (
              <span class="branch">
                <span class="name">{step.sides[side].path(own[place])}</span>
                <small>{step.sides[side].calls.modules[own[place]].type}</small>
              </span>
            )}
            pick={(place, isPassing) => {
              setChosen(chosen.with(side, own[place]));
              openModule(step, side, own[place], selection.phase, isPassing);
            }}
          />
        </>
      ))}
      {pairs.map((pair) => (
        <p class="pair">
          <span>{pair.join(" = ")}</span>
          <Button class="bare" press={() => keep(pairs.filter((each) => each !== pair))}>
            Undo
          </Button>
        </p>
      ))}
      <p class="controls">
        <button
          type="button"
          disabled={!canPair}
          onClick={() => keep([...pairs, [path(0, chosen[0]), path(1, chosen[1])]])}
        >
          Pair
        </button>
        <button type="button" class="primary" disabled={!pairs.length} onClick={save}>
          Save mapping.yaml
        </button>
      </p>
      <small>
        Choose one on each side and pair them. Then compare again with <code>--mapping</code>.
      </small>
    </div>
  );
}
