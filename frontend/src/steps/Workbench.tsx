// One open step: what finds a call, what shows it among the others, and its details.
import { useLayoutEffect, useState } from "preact/hooks";
import { go, useAddress, useKeys } from "../address";
import { focusSearch, Tabs } from "../parts/frame";
import { CallList } from "./CallList";
import { Chart } from "./Chart";
import { Details } from "./Details";
import { Flow } from "./Flow";
import { index, NONE, type Step } from "./model";
import { microFor, nodesIn, standingFor } from "./nodes";
import { Pairing } from "./Pairing";
import { type Selection, select } from "./selection";
import { Tokens } from "./Tokens";
import { Trails } from "./Trails";
import { Tree } from "./Tree";

interface Props {
  step: Step;
  selection: Selection;
  pane: string;
  isActive: boolean; // otherwise it only stands in for the step that is being loaded
}

export function Workbench({ step, selection, pane, isActive }: Props) {
  const tabs = [...(index.trails.length ? ["Path"] : []), "Modules", "Calls"];
  const asked = useAddress().text("tab");
  const tab = pane === "Pairing" ? "" : (tabs.find((name) => name === asked) ?? tabs[0]);
  const side = step.sides[selection.side];
  // By key, so that folds outlast a change of step, rank or tab.
  const folds = useState(
    () => new Set(step.sides[0].childrenOf(NONE).map((at) => step.sides[0].keys[at])),
  );
  const [searches, setSearches] = useState(0);
  useLayoutEffect(() => {
    if (searches) focusSearch();
  }, [searches]);

  const change = (changes: Partial<Selection>) =>
    isActive && select(step, { ...selection, ...changes }, "call" in changes);
  const { module, phase, call } = selection;
  const walk = (by: number) => {
    const micro = microFor(side, module, phase, call, selection.micro);
    const nodes = nodesIn(side, module, phase, micro, call);
    const at = nodes.findIndex(({ calls }) => calls.includes(call));
    const next = at === NONE && by < 0 ? nodes.at(-1) : nodes[at + by];
    if (next) change({ call: standingFor(side, next) });
  };
  useKeys({
    "/": () => {
      go({ tab: "Calls", ...(pane === "Pairing" && { pane: null }) }, true);
      setSearches(searches + 1);
    },
    u: () => change({ module: side.parent(module) }),
    d: () => {
      const lineage = side.lineage(call === NONE ? NONE : side.calls.module[call]);
      change({ module: lineage[lineage.indexOf(module) + 1 || lineage.length] ?? module });
    },
    // The list of calls has these keys while it is shown.
    ...(tab !== "Calls" && { j: () => walk(1), k: () => walk(-1) }),
  });
  return (
    <div class="workbench" aria-busy={!isActive}>
      {pane === "Pairing" ? (
        <Pairing step={step} selection={selection} />
      ) : (
        <>
          <section class="card finder" aria-label="Finder">
            <div class="head">
              <Tabs names={tabs} chosen={tab} pick={(name) => go({ tab: name }, true)} />
            </div>
            {tab === "Path" && <Trails step={step} selection={selection} />}
            {tab === "Modules" && <Tree step={step} selection={selection} folds={folds} />}
            {tab === "Calls" && <CallList step={step} selection={selection} isActive={isActive} />}
          </section>
          {pane === "Tokens" ? (
            <Tokens step={step} selection={selection} />
          ) : (
            <div class="middle">
              <Chart step={step} selection={selection} />
              <Flow step={step} selection={selection} />
            </div>
          )}
        </>
      )}
      <Details step={step} selection={selection} />
    </div>
  );
}
