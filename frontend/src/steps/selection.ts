// What is selected in a step. What the address leaves open falls to the call that the command
// was asked for, or else to the culprit.
import { type Changes, go, type useAddress } from "../address";
import { index, NONE, PHASES, type Place, type Side, type Step } from "./model";

export interface Selection {
  side: number;
  call: number;
  module: number; // the open one, which holds the call at any depth
  phase: string;
  micro: number; // NONE: all of them
}

export const CLEARED: Changes = {
  side: null,
  call: null,
  like: null,
  module: null,
  phase: null,
  around: null,
};

export function selectionIn(step: Step, address: ReturnType<typeof useAddress>): Selection {
  const number = Math.min(address.number("side") ?? 0, step.sides.length - 1);
  const side = step.sides[number];
  // Only a choice that the page offers may filter anything.
  const micro = microChoices(step).find((each) => each === address.number("micro")) ?? NONE;
  const key = address.text("module");
  const culprit = index.culprits.find((each) => `${each.rank}/${each.step}` === step.key);
  const asked = index.start?.join("/") === step.key ? index.startCall : null;
  const first = key === undefined && !number ? (asked ?? culprit?.call) : NONE;
  const like = address.text("like");
  let call = address.number("call") ?? (like ? callLike(side, like, micro) : first) ?? NONE;
  if (call >= side.calls.module.length) call = NONE;
  let module = side.keys.indexOf(key ?? "");
  if (key === undefined) {
    const blamed = side.calls.modules.findIndex(({ path }) => path === culprit?.module);
    const models = side.childrenOf(NONE);
    module = blamed === NONE && models.length === 1 ? models[0] : blamed;
    if (call !== NONE) module = side.home(call);
  }
  const given = PHASES.find((name) => name === address.text("phase"));
  const phase = given ?? (call === NONE ? PHASES[0] : side.phase(call));
  return { side: number, call, module, phase, micro };
}

export function microChoices({ sides: [{ microBatches }] }: Step): number[] {
  return microBatches.length > 1 ? microBatches : [];
}

// A call's number means nothing in another step or rank. Its module, name and line do.
export const siteOf = (side: Side, call: number) =>
  [
    side.keys[side.calls.module[call]],
    side.calls.phase[call],
    side.name(call),
    side.location(call),
  ].join("|");

function callsAt(side: Side, site: string): number[] {
  const { module } = side.calls;
  const mayHold = side.keys.map((key) => site.startsWith(`${key}|`));
  return [...module.keys()].filter(
    (call) => (module[call] === NONE || mayHold[module[call]]) && siteOf(side, call) === site,
  );
}

// As "micro-batch|how many of its kind precede it there|site".
function likenessOf(side: Side, call: number): string {
  const [{ micro }, site] = [side.calls, siteOf(side, call)];
  const alike = callsAt(side, site).filter((each) => micro[each] === micro[call]);
  return [micro[call], alike.indexOf(call), site].join("|");
}

function callLike(side: Side, likeness: string, filter: number): number | undefined {
  const [own, place, ...site] = likeness.split("|");
  const { micro } = side.calls;
  const alike = callsAt(side, site.join("|")).filter((call) => isInMicro(micro[call], filter));
  const nearest = alike.find((call) => micro[call] === Number(own)) ?? alike[0];
  return alike.filter((call) => micro[call] === micro[nearest])[Number(place)];
}

// The selection in terms that hold in any step, rank and micro-batch.
export function portable(step: Step, { side, call, module, phase }: Selection): Changes {
  const own = step.sides[side];
  const like = call !== NONE && { like: likenessOf(own, call) };
  return { side: side || null, module: own.keys[module] ?? "", phase, call: null, ...like };
}

export function selectCall(side: number, call: number, isPassing = false) {
  go({ ...CLEARED, side: side || null, call }, isPassing);
}

// Opens a module, with one of the calls inside it selected or with none.
export function select(step: Step, wanted: Omit<Selection, "micro">, isPassing = false) {
  const { side, call, module, phase } = wanted;
  const key = step.sides[side].keys[module] ?? "";
  go(
    { ...CLEARED, side: side || null, module: key, phase, call: call === NONE ? null : call },
    isPassing,
  );
}

export function openModule(
  step: Step,
  side: number,
  module: number,
  phase: string,
  isPassing = false,
) {
  select(step, { side, module, phase, call: NONE }, isPassing);
}

// Whatever could hide that call is lifted.
export function goTo({ step, rank, call }: Omit<Place, "module">, more: Changes = {}) {
  const filters = { pane: null, micro: null, from: null, to: null };
  go({ ...CLEARED, ...filters, step, rank, call: call === NONE ? null : call, ...more });
}

export const isInMicro = (own: number, micro: number) =>
  micro === NONE || own === NONE || own === micro;
