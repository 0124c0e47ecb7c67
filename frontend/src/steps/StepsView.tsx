// A comparison, or one run: the verdict, and one step of one rank to look into.
import { useMemo, useRef } from "preact/hooks";
import { type Changes, go, useAddress, useKeys } from "../address";
import { load, useResult } from "../data";
import { count } from "../format";
import { Page, Pending, Select, Tabs } from "../parts/frame";
import { Findings, goToFinding, useFinding } from "./Finding";
import { index, isComparison, NONE, openStep, type Step, type StepData } from "./model";
import { microChoices, portable, type Selection, selectionIn } from "./selection";
import "./steps.css";
import "./flow.css";
import "./pairing.css";
import { Workbench } from "./Workbench";

const KEYS = {
  "/": "search",
  "j k": "next and previous call",
  "u d": "up and down a module",
  c: "culprit",
  "[ ]": "step",
};

export function StepsView() {
  if (index.start) return <Steps start={index.start} />;
  return (
    <Page>
      <Findings />
    </Page>
  );
}

function Steps({ start }: { start: [number, number] }) {
  const address = useAddress();
  const [rank, number] = [address.number("rank") ?? start[0], address.number("step") ?? start[1]];
  const key = `${rank}/${number}`;
  const state = useResult(key, async () => {
    if (!(index.ranks.includes(rank) && index.steps.includes(number))) {
      throw new Error(`There is no step ${number} of rank ${rank}. Choose another above.`);
    }
    return openStep(rank, number, await load<StepData>(`step/${key}`));
  });
  // The last step stays until the next is there. Taken away, it would take the scroll positions,
  // the focus and the folds with it.
  const kept = useRef<{ step: Step; selection: Selection }>(undefined);
  if (state.data) kept.current = { step: state.data, selection: selectionIn(state.data, address) };
  const shown = kept.current;

  const move = (changes: Changes) =>
    go({
      call: null,
      ...(state.data && shown && portable(shown.step, shown.selection)),
      ...changes,
    });
  const stepBy = (by: number) => {
    const next = index.steps[index.steps.indexOf(number) + by];
    if (next !== undefined) move({ step: next });
  };
  const finding = useFinding();
  useKeys({ "[": () => stepBy(-1), "]": () => stepBy(1), c: () => goToFinding(finding) });

  const panes = panesOf(shown?.step);
  const usual = shown?.step.isRebatched || (!isComparison && index.question === "compare");
  const pane = [address.text("pane"), usual && "Tokens"].find((x) => x && panes.has(x)) || "Graph";
  const micros = shown ? microChoices(shown.step) : [];
  const [steps, ranks] = useMemo(choices, []);
  const controls = (
    <>
      {panes.size > 1 && (
        <Tabs
          names={[...panes.values()]}
          chosen={panes.get(pane) as string}
          pick={(title) => go({ pane: title.split(" ")[0] })}
        />
      )}
      <Select label="Step" value={number} options={steps} pick={(step) => move({ step })} />
      {micros.length > 0 && (
        <Select
          key="micro"
          label="Micro-batch"
          value={shown?.selection.micro ?? NONE}
          options={[[NONE, "all"], ...micros]}
          pick={(micro) => move({ micro: micro === NONE ? null : micro })}
        />
      )}
      <Select label="Rank" value={rank} options={ranks} pick={(next) => move({ rank: next })} />
    </>
  );
  return (
    <Page controls={controls}>
      <div class="steps">
        <Findings step={shown?.step} />
        <div class={state.problem ? "opened failed" : "opened"}>
          {shown && <Workbench {...shown} pane={pane} isActive={!!state.data} />}
          {!state.data && <Pending state={state} />}
        </div>
        <footer>
          {Object.entries(KEYS).map(([keys, action]) => (
            <span>
              {keys.split(" ").map((each) => (
                <kbd>{each}</kbd>
              ))}{" "}
              {action}
            </span>
          ))}
        </footer>
      </div>
    </Page>
  );
}

// Each with its title.
function panesOf(step?: Step): Map<string, string> {
  const panes = new Map([["Graph", "Graph"]]);
  if (step?.hasTokens) panes.set("Tokens", "Tokens");
  if (step?.sides[1]?.calls.modules.length && step.sides[0].calls.modules.length) {
    const lone = step.sides.flatMap(({ keys, counterpart }) =>
      keys.filter((_, module) => !counterpart.has(module)),
    );
    panes.set("Pairing", lone.length ? `Pairing (${count(lone.length)} unpaired)` : "Pairing");
  }
  return panes;
}

// The steps and the ranks. Among many, those with a finding are named, and such ranks come first.
function choices(): [number, string][][] {
  const named = (all: number[], found: Set<number>) =>
    all.map((each): [number, string] => [
      each,
      all.length > 1 && found.has(each) ? `${each} (finding)` : String(each),
    ]);
  const origins = index.trails.flatMap(({ isOrigin, ranks }) => (isOrigin ? ranks : []));
  const found = new Set([...index.culprits.map(({ rank }) => rank), ...origins]);
  const ranks = index.ranks.toSorted((a, b) => Number(found.has(b)) - Number(found.has(a)));
  return [
    named(index.steps, new Set(index.culprits.map(({ step }) => step))),
    index.isMerged ? [[ranks[0], "all, merged"]] : named(ranks, found),
  ];
}
