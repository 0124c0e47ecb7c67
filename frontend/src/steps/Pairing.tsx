// Which module is which. The pairs that the user makes or corrects are a file for --mapping.
import { useMemo, useState } from "preact/hooks";
import { go, useAddress } from "../address";
import { download } from "../data";
import { count, counted } from "../format";
import { Button, Card, Select } from "../parts/frame";
import { Rows } from "../parts/Rows";
import { asYaml, type Entry, entriesIn, flawOf, forEveryLayer, merged, pairedBy } from "./mapping";
import { index, SIDES, type Side, type Step } from "./model";
import { searchModules } from "./search";
import { openModule, type Selection } from "./selection";

type Partners = (string | undefined)[]; // by module: its counterpart's path

export function Pairing({ step, selection }: { step: Step; selection: Selection }) {
  const text = useAddress().text("pairs");
  const { added, paths, entries, partners } = useMemo(() => {
    const paths = step.sides.map(({ calls }) => new Set(calls.modules.map(({ path }) => path)));
    const added = entriesIn(text);
    const entries = merged(index.mapping ?? [], added, paths);
    const pairs = [...pairedBy(entries, paths)].map(([ours, [theirs]]): Entry => [ours, theirs]);
    return { added, paths, entries, partners: partnersWith(step, pairs) };
  }, [step, text]);
  const [shows, setShows] = useState(partners.flat().includes(undefined) ? "unpaired" : "all");
  const [chosen, setChosen] = useState<Partners>([undefined, undefined]);
  const [isStarred, setIsStarred] = useState(true);
  const [typed, setTyped] = useState<Partners>();

  const starred = isWhole(chosen) && isStarred && forEveryLayer(chosen);
  const draft = typed ?? (starred && pairedBy([starred], paths).size > 1 ? starred : chosen);
  const flaw = isWhole(draft) ? flawOf(draft, paths) : "Choose a module of each run.";
  const keep = (kept: Entry[]) => go({ pairs: kept.length ? JSON.stringify(kept) : null });
  const pair = () => {
    keep([...added, draft as Entry]);
    setChosen([undefined, undefined]);
    setTyped(undefined);
  };
  const tools = (
    <>
      <Select label="Show" value={shows} options={["unpaired", "all"]} pick={setShows} />
      <button
        type="button"
        class="primary"
        disabled={!added.length}
        onClick={() => download("mapping.yaml", new Blob([asYaml(entries)]))}
      >
        Save mapping.yaml
      </button>
    </>
  );
  return (
    <Card title="Pairs of modules" tools={tools} class="pairing">
      <div class="lists">
        {[1, 0].map((number) => (
          <div key={number}>
            <Modules
              side={step.sides[number]}
              name={SIDES[number]}
              partners={partners[number]}
              showsAll={shows === "all"}
              chosen={chosen[number]}
              pick={(module, isPassing) => {
                setChosen(chosen.with(number, step.sides[number].calls.modules[module].path));
                setTyped(undefined);
                openModule(step, number, module, selection.phase, isPassing);
              }}
            />
            <input
              aria-label={`Name in the ${SIDES[number]}`}
              placeholder="A path. * stands for one part of it."
              value={draft[number] ?? ""}
              onInput={(event) => setTyped(draft.with(number, event.currentTarget.value))}
            />
          </div>
        ))}
      </div>
      <p class="controls">
        <button type="button" disabled={!!flaw} onClick={pair}>
          Pair
        </button>
        <label class="choice">
          <input
            type="checkbox"
            checked={isStarred}
            onChange={() => {
              setIsStarred(!isStarred);
              setTyped(undefined);
            }}
          />
          in every layer, with *
        </label>
        <output>
          {flaw || `This pairs ${counted(pairedBy([draft as Entry], paths).size, "module")}.`}
        </output>
        <small>
          Then compare again with <code>--mapping</code>. A pair's children pair by themselves.
        </small>
      </p>
      <ul class="entries" aria-label="Mapping">
        {entries.map((entry) => (
          <li>
            <span>{entry.toReversed().join(" = ")}</span>
            {added.includes(entry) ? (
              <Button class="bare" press={() => keep(added.filter((each) => each !== entry))}>
                Undo
              </Button>
            ) : (
              <small>given</small>
            )}
          </li>
        ))}
      </ul>
    </Card>
  );
}

const isWhole = (names: Partners): names is Entry => !names.includes(undefined);

// By side. A module whose counterpart has been given to another is left without one.
function partnersWith({ sides }: Step, byHand: Entry[]): Partners[] {
  const given = [new Map(byHand), new Map(byHand.map(([ours, theirs]) => [theirs, ours]))];
  return sides.map(({ calls, counterpart }, number) =>
    calls.modules.map(({ path }, module) => {
      const found = sides[1 - number].calls.modules[counterpart.get(module) ?? -1]?.path;
      return given[number].get(path) ?? (given[1 - number].has(found) ? undefined : found);
    }),
  );
}

function Modules(props: {
  side: Side;
  name: string;
  partners: Partners;
  showsAll: boolean;
  chosen?: string;
  pick: (module: number, isPassing: boolean) => void;
}) {
  const { side, name, partners, showsAll } = props;
  const [query, setQuery] = useState("");
  const found = useMemo(
    () => searchModules(side, query).filter((at) => showsAll || partners[at] === undefined),
    [side, query, partners, showsAll],
  );
  const row = (place: number) => {
    const [module, partner] = [found[place], partners[found[place]]];
    const other = partner === undefined ? "unpaired" : `= ${partner || "(root)"}`;
    return (
      <span class="listed" title={`${side.path(module)}\n${other}`}>
        <span class="name path">
          <bdi>{side.path(module)}</bdi>
        </span>
        <small>{side.calls.modules[module].type}</small>
        <small class="where path">
          <bdi>{showsAll && other}</bdi>
        </small>
      </span>
    );
  };
  return (
    <>
      <h3>
        {name} <small>{count(found.length)}</small>
        <input
          type="search"
          aria-label={`Search the ${name}`}
          placeholder="Pattern, or text of a path or class"
          value={query}
          onInput={(event) => setQuery(event.currentTarget.value)}
        />
      </h3>
      <Rows
        label={`Modules of the ${name}`}
        length={found.length}
        height={38}
        chosen={found.findIndex((module) => side.calls.modules[module].path === props.chosen)}
        row={row}
        pick={(place, isPassing) => props.pick(found[place], isPassing)}
      />
    </>
  );
}
