import { useMemo } from "preact/hooks";
import { go, useAddress } from "../address";
import { counted, fileName, scientific } from "../format";
import { Search, Select } from "../parts/frame";
import { Rows } from "../parts/Rows";
import { isComparison, NONE, PHASES, type Step } from "./model";
import { GROUPS, Sign, WORDS } from "./Sign";
import { isInMicro, type Selection, selectCall } from "./selection";

// The suspect's calls that pass the search and the filters.
export function useFound(step: Step, micro: number): number[] {
  const address = useAddress();
  const [query, only, during] = ["q", "only", "in"].map((name) => address.text(name) ?? "");
  return useMemo(() => {
    const [side] = step.sides;
    const { calls } = side;
    const tests = (query.toLowerCase().match(/\S+/g) ?? []).map((word) => {
      const has = (text: string) => text.toLowerCase().includes(word);
      const names = calls.names.map(has);
      const modules = calls.modules.map(({ path, type }) => has(`${path} ${type}`));
      const places = calls.places.map(([, file, line, , text]) =>
        has(`${fileName(file)}:${line} ${text}`),
      );
      return (call: number) =>
        names[calls.name[call]] || modules[calls.module[call]] || places[calls.place[call]];
    });
    return [...calls.module.keys()].filter(
      (call) =>
        (only ? side.group(call) === only : query || side.group(call) !== "hidden") &&
        (!during || side.phase(call) === during) &&
        isInMicro(calls.micro[call], micro) &&
        tests.every((test) => test(call)),
    );
  }, [step, query, only, during, micro]);
}

export function CallList({
  step,
  selection,
  found,
}: {
  step: Step;
  selection: Selection;
  found: number[];
}) {
  const [side] = step.sides;
  const address = useAddress();
  const row = (place: number) => {
    const call = found[place];
    const level = side.calls.level[call];
    return (
      <span class="call">
        <Sign group={side.group(call)} />
        <span class="name">{side.name(call)}</span>
        <small class="number">{isComparison && level !== null && scientific(level)}</small>
        <small class="where">{side.path(side.calls.module[call])}</small>
      </span>
    );
  };
  return (
    <>
      <div class="filters">
        <Search
          label="Operator, module or line"
          value={address.text("q") ?? ""}
          type={(q) => go({ q: q || null }, true)}
          enter={() => {
            if (found.length) selectCall(0, found[0]);
            document.querySelector<HTMLElement>(".finder .rows")?.focus();
          }}
        />
        <Select
          label="Result"
          value={address.text("only") ?? ""}
          options={[["", "any"], ...GROUPS.map((group): [string, string] => [group, WORDS[group]])]}
          pick={(only) => go({ only: only || null })}
        />
        <Select
          label="Phase"
          value={address.text("in") ?? ""}
          options={[["", "any"], ...PHASES]}
          pick={(name) => go({ in: name || null })}
        />
        <small role="status">{counted(found.length, "call")}</small>
      </div>
      <Rows
        label="Calls"
        length={found.length}
        height={40}
        chosen={selection.side ? NONE : found.indexOf(selection.call)}
        row={row}
        pick={(place, isPassing) => selectCall(0, found[place], isPassing)}
      />
    </>
  );
}
