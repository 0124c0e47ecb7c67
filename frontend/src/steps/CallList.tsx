import { useMemo } from "preact/hooks";
import { go, useAddress, useKeys } from "../address";
import { count, counted, scientific } from "../format";
import { Search, Select } from "../parts/frame";
import { Rows } from "../parts/Rows";
import { isComparison, NONE, PHASES, type Step, suspectsCall } from "./model";
import { GROUPS, Sign, WORDS } from "./Sign";
import { searchCalls } from "./search";
import { isInMicro, type Selection, selectCall } from "./selection";
import { countedNoun } from "./Tally";

// The suspect's calls that pass the search and the filters, which act only while they are shown.
export function CallList(props: { step: Step; selection: Selection; isActive: boolean }) {
  const { step, selection } = props;
  const [side] = step.sides;
  const address = useAddress();
  const query = address.text("q") ?? "";
  const only = GROUPS.find((group) => group === address.text("only")) ?? "";
  const during = PHASES.find((phase) => phase === address.text("in")) ?? "";
  const found = useMemo(
    () =>
      searchCalls(side, query).filter(
        (call) =>
          (only ? side.group(call) === only : query.trim() || side.group(call) !== "hidden") &&
          (!during || side.phase(call) === during) &&
          isInMicro(side.calls.micro[call], selection.micro),
      ),
    [side, query, only, during, selection.micro],
  );
  const ofTheVerdict = useMemo(() => found.filter(side.isCounted).length, [found]);
  const from = suspectsCall(step, selection);
  const visit = (call?: number) =>
    props.isActive && call !== undefined && selectCall(0, call, true);
  const opened = selection.side
    ? step.sides[1].counterpart.get(selection.module)
    : selection.module;
  const inside = useMemo(() => side.inside(opened ?? NONE), [side, opened]);
  const isInside = (call: number) => inside(side.calls.module[call]);
  useKeys({
    j: () =>
      visit(from === NONE ? (found.find(isInside) ?? found[0]) : found.find((x) => x > from)),
    k: () =>
      visit(
        from === NONE
          ? (found.findLast(isInside) ?? found.at(-1))
          : found.findLast((x) => x < from),
      ),
  });
  const row = (place: number) => {
    const call = found[place];
    const level = side.calls.level[call];
    const path = side.path(side.calls.module[call]);
    return (
      <span class="call" title={`${side.name(call)}\n${path}`}>
        <Sign group={side.group(call)} />
        <span class="name">{side.name(call)}</span>
        <small class="number">{isComparison && level !== null && scientific(level)}</small>
        <small class="where path">
          <bdi>{path}</bdi>
        </small>
      </span>
    );
  };
  return (
    <>
      <div class="filters">
        <Search
          label="Pattern, or text of a line"
          value={query}
          type={(q) => go({ q: q || null }, true)}
          enter={() => {
            if (found.length) selectCall(0, found[0]);
            document.querySelector<HTMLElement>(".finder .rows")?.focus();
          }}
        />
        <Select
          label="Result"
          value={only}
          options={[["", "any"], ...GROUPS.map((group): [string, string] => [group, WORDS[group]])]}
          pick={(group) => go({ only: group || null })}
        />
        <Select
          label="Phase"
          value={during}
          options={[["", "any"], ...PHASES]}
          pick={(name) => go({ in: name || null })}
        />
        <small role="status">
          {counted(found.length, "call")}
          {ofTheVerdict < found.length && `, ${count(ofTheVerdict)} of them ${countedNoun(side)}`}
        </small>
      </div>
      <Rows
        label="Calls"
        length={found.length}
        height={40}
        chosen={found.indexOf(from)}
        row={row}
        pick={(place, isPassing) => selectCall(0, found[place], isPassing)}
      />
    </>
  );
}
