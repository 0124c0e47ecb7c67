// What is selected in a step. What the address leaves open falls to the call that the command
// was asked for, or else to the culprit.
import { type Changes, go, type useAddress } from "../address";
import { index, NONE, PHASES, type Place, type Step } from "./model";

export interface Selection {
  side: number;
  call: number;
  module: number;
  phase: string;
  micro: number; // NONE: all of them
}

export const CLEARED: Changes = { side: null, call: null, module: null, phase: null, around: null };

export function selectionIn(step: Step, address: ReturnType<typeof useAddress>): Selection {
  const side = Math.min(address.number("side") ?? 0, step.sides.length - 1);
  const { calls, keys, phase, childrenOf } = step.sides[side];
  const key = address.text("module");
  const culprit = index.culprits.find((each) => `${each.rank}/${each.step}` === step.key);
  const asked = index.start?.join("/") === step.key ? index.startCall : null;
  const first = key === undefined && !side ? (asked ?? culprit?.call) : NONE;
  let call = address.number("call") ?? first ?? NONE;
  if (call >= calls.module.length) call = NONE;
  let module = keys.indexOf(key ?? "");
  if (key === undefined) {
    const blamed = calls.modules.findIndex(({ path }) => path === culprit?.module);
    const models = childrenOf(NONE);
    module = blamed === NONE && models.length === 1 ? models[0] : blamed;
    if (call !== NONE) module = step.sides[side].home(call);
  }
  const given = PHASES.find((name) => name === address.text("phase"));
  return {
    side,
    call,
    module,
    phase: given ?? (call === NONE ? PHASES[0] : phase(call)),
    micro: address.number("micro") ?? NONE,
  };
}

export function selectCall(side: number, call: number, isPassing = false) {
  go({ ...CLEARED, side: side || null, call }, isPassing);
}

export function openModule(
  step: Step,
  side: number,
  module: number,
  phase: string,
  isPassing = false,
) {
  const key = step.sides[side].keys[module] ?? "";
  go({ ...CLEARED, side: side || null, module: key, phase }, isPassing);
}

export function goTo({ step, rank, call }: Omit<Place, "module">) {
  go({ ...CLEARED, micro: null, step, rank, call: call === NONE ? null : call });
}

export const isInMicro = (own: number, micro: number) =>
  micro === NONE || own === NONE || own === micro;
