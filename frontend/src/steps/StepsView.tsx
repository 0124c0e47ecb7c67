// A comparison, or one run: the verdict, and one step of one rank to look into.
import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import { go, useAddress, useKeys } from "../address";
import { load, useResult } from "../data";
import { focusSearch, Page, Pending, Select, Tabs } from "../parts/frame";
import { CallList, useFound } from "./CallList";
import { Chart } from "./Chart";
import { Details } from "./Details";
import { Finding, Trails } from "./Finding";
import { Flow } from "./Flow";
import { index, isComparison, NONE, openStep, type Step, type StepData } from "./model";
import { Pairing, unpaired } from "./Pairing";
import { goTo, openModule, selectCall, selectionIn } from "./selection";
import "./steps.css";
import { Tree } from "./Tree";

const KEYS = {
  "/": "search",
  "j k": "next and previous call",
  c: "culprit",
  u: "up a module",
  "[ ]": "step",
};

export function StepsView() {
  if (index.start) return <Steps start={index.start} />;
  return (
    <Page>
      <Finding />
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
    return openStep(key, await load<StepData>(`step/${key}`));
  });
  // The module stays open, since its name means the same elsewhere. A call's number may not.
  const move = (changes: { step?: number; rank?: number }) => {
    const selection = state.data && selectionIn(state.data, address);
    const module = selection && (state.data?.sides[selection.side].keys[selection.module] ?? "");
    const kept = selection && {
      module: module ?? null,
      phase: selection.phase,
      side: selection.side || null,
    };
    go({ call: null, around: null, from: null, to: null, ...kept, ...changes });
  };
  const stepBy = (by: number) =>
    move({ step: index.steps[index.steps.indexOf(number) + by] ?? number });
  useKeys({
    "[": () => stepBy(-1),
    "]": () => stepBy(1),
    c: () => index.culprits[0] && goTo(index.culprits[0]),
  });
  const microBatches = state.data?.microBatches ?? [];
  const controls = (
    <>
      <Select label="Step" value={number} options={index.steps} pick={(step) => move({ step })} />
      {microBatches.length > 1 && (
        <Select
          label="Micro-batch"
          value={address.number("micro") ?? NONE}
          options={[[NONE, "all"], ...microBatches]}
          pick={(micro) => {
            move({});
            go({ micro: micro === NONE ? null : micro }, true);
          }}
        />
      )}
      <Select
        label="Rank"
        value={rank}
        options={index.isMerged ? [[rank, "all, merged"]] : index.ranks}
        pick={(next) => move({ rank: next })}
      />
    </>
  );
  return (
    <Page controls={controls}>
      <Finding />
      <Trails />
      {state.data ? <Opened step={state.data} /> : <Pending state={state} />}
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
    </Page>
  );
}

function Opened({ step }: { step: Step }) {
  const address = useAddress();
  const selection = selectionIn(step, address);
  const found = useFound(step, selection.micro);
  const canPair = useMemo(() => isComparison && unpaired(step).some((own) => own.length), [step]);
  const hasChart = useMemo(() => {
    const { calls, countsOf } = step.sides[0];
    return (
      calls.level.some((level) => level !== null) ||
      countsOf(NONE).cause + countsOf(NONE).victim > 0
    );
  }, [step]);
  const tabs = ["Modules", "Calls", ...(canPair ? ["Unpaired"] : [])];
  const tab = tabs.find((name) => name === address.text("tab")) ?? tabs[0];
  const [searches, setSearches] = useState(0);
  useLayoutEffect(() => {
    if (searches) focusSearch();
  }, [searches]);
  const side = step.sides[selection.side];
  const from = selection.side ? (side.calls.partner[selection.call] ?? NONE) : selection.call;
  const visit = (call?: number) => call !== undefined && selectCall(0, call, true);
  useKeys({
    "/": () => {
      go({ tab: "Calls" }, true);
      setSearches(searches + 1);
    },
    j: () => visit(found.find((call) => call > from)),
    k: () => visit(found.findLast((call) => call < from)),
    u: () => openModule(step, selection.side, side.parent(selection.module), selection.phase),
  });
  return (
    <>
      {hasChart && <Chart step={step} selection={selection} />}
      <div class="workbench">
        <section class="card finder" aria-label="Finder">
          <div class="head">
            <Tabs names={tabs} chosen={tab} pick={(name) => go({ tab: name }, true)} />
          </div>
          {tab === "Modules" && <Tree step={step} selection={selection} />}
          {tab === "Calls" && <CallList step={step} selection={selection} found={found} />}
          {tab === "Unpaired" && <Pairing step={step} selection={selection} />}
        </section>
        <Flow step={step} selection={selection} />
        <Details step={step} selection={selection} />
      </div>
    </>
  );
}
