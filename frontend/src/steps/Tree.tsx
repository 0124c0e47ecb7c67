import { type Dispatch, type StateUpdater, useMemo } from "preact/hooks";
import { pixels } from "../format";
import { Rows } from "../parts/Rows";
import { NONE, type Step } from "./model";
import { Sign } from "./Sign";
import { openModule, type Selection } from "./selection";

// The keys of the modules that the user has unfolded.
type Folds = [Set<string>, Dispatch<StateUpdater<Set<string>>>];

export function Tree(props: { step: Step; selection: Selection; folds: Folds }) {
  const { step, selection } = props;
  const [side] = step.sides;
  const current = selection.side
    ? step.sides[1].counterpart.get(selection.module)
    : selection.module;
  const [unfolded, setUnfolded] = props.folds;
  // The way to the selection is always open.
  const above = useMemo(() => new Set(side.lineage(side.parent(current ?? NONE))), [side, current]);
  const isOpen = (module: number) => above.has(module) || unfolded.has(side.keys[module]);
  const rows = useMemo(() => {
    const listed: [number, number][] = [];
    const list = (module: number, depth: number) => {
      listed.push([module, depth]);
      if (isOpen(module)) for (const child of side.childrenOf(module)) list(child, depth + 1);
    };
    list(NONE, 0);
    return listed;
  }, [side, unfolded, above]);

  const open = (module: number, isPassing: boolean) => {
    setUnfolded((old) => new Set([...old, ...[...above].map((each) => side.keys[each])]));
    openModule(step, 0, module, selection.phase, isPassing);
  };
  const fold = (module: number, shouldOpen: boolean) => {
    if (!shouldOpen && above.has(module)) open(module, true);
    const key = side.keys[module];
    setUnfolded(
      (old) => new Set(shouldOpen ? [...old, key] : [...old].filter((each) => each !== key)),
    );
  };
  const own = current ?? NONE;
  const keys = {
    ArrowRight: () => fold(own, true),
    ArrowLeft: () =>
      isOpen(own) && side.childrenOf(own).length ? fold(own, false) : open(side.parent(own), true),
  };
  const row = (place: number) => {
    const [module, depth] = rows[place];
    const { name, type } = side.calls.modules[module] ?? {};
    const toggle = (event: Event) => {
      event.stopPropagation();
      fold(module, !isOpen(module));
    };
    return (
      <span
        class="branch"
        style={pixels({ paddingLeft: 12 * Math.max(depth - 1, 0) })}
        title={side.path(module)}
      >
        {module !== NONE && side.childrenOf(module).length ? (
          <button
            type="button"
            class="bare fold"
            tabIndex={-1}
            aria-label="Unfold"
            aria-expanded={isOpen(module)}
            onClick={toggle}
          />
        ) : (
          <i class="fold" />
        )}
        <Sign group={side.moduleGroup(module)} />
        <span class="name">{side.shortName(module)}</span>
        <small>{name && type}</small>
      </span>
    );
  };
  return (
    <Rows
      label="Modules"
      length={rows.length}
      height={24}
      chosen={rows.findIndex(([module]) => module === current)}
      row={row}
      pick={(place, isPassing) => open(rows[place][0], isPassing)}
      keys={keys}
    />
  );
}
