// A step's columns, as viewer/calls.py and viewer/marks.py write them, and its tree of modules.
import { index as anyIndex, type Index } from "../data";
import { fileName } from "../format";

export const NONE = -1;
export type Group = "hidden" | "plain" | "agrees" | "unchecked" | "victim" | "cause";
type Pairs = [string, string][];

export interface Source {
  file: string;
  function: string;
  line: number;
  lines: [number, string][];
}

export interface Place {
  step: number;
  rank: number;
  call: number;
  module: string;
}

export interface Culprit extends Place {
  kind: string;
  moment: string; // its step, rank and phase, in words
  reason: string;
  lines: string[]; // the evidence and the remedy
  file: string | null;
  line: number | null;
  source: string;
  sources: (Source | null)[]; // by side
}

export interface Trail {
  name: string;
  ranks: number[];
  rank: number; // whose calls the stops are
  isOrigin: boolean;
  target: string;
  stops: (Omit<Place, "rank"> & { phase: string; op: string })[];
}

interface StepsIndex extends Index {
  question: string;
  coverage: string;
  culprits: Culprit[];
  ranks: number[];
  steps: number[];
  start: [number, number] | null;
  startCall?: number | null; // the call that `show` was asked for
  states: [string, Group][];
  chunk: number;
  wrapperNames: string[];
  nonfiniteStates: number[];
  trails: Trail[];
  isMerged?: boolean;
  mapping?: Pairs;
}

export const index = anyIndex as StepsIndex;
export const isComparison = index.paths.length > 1;
export const SIDES = ["suspect", "reference"];
export const PHASES = ["forward", "backward", "optimizer"];

interface Columns {
  modules: { path: string; name: string; parent: number; type: string; settings: Pairs }[];
  places: [caller: number, file: string, line: number, function: string, text: string][];
  signatures: {
    kind: string;
    inputs: string[];
    outputs: string[];
    arguments: Pairs;
    operatorNames: string[];
    tensorName: string | null;
  }[];
  shapes: string[];
  names: string[];
  notes: [number, string][];
  name: number[];
  signature: number[];
  shape: number[];
  phase: number[];
  module: number[];
  place: number[];
  forward: number[];
  micro: number[];
  counted: number[]; // the calls that a verdict counts
  countedKind: string;
  reads: number[][];
  hasEveryOperator: boolean;
  state: number[];
  level: (number | null)[];
  bound: (number | null)[];
  partner: number[];
}

export interface StepData {
  sides: Columns[];
  modulePairs: [number, number][];
  withTensors: number[];
  hasTokens: boolean;
  isRebatched: boolean;
}

export type Counts = Record<Group, number>;
const NOT_JUDGED = index.states?.findIndex(([name]) => name === "not judged");

export class Side {
  readonly children = new Map<number, number[]>([[NONE, []]]);
  readonly counts = new Map<number, Counts>();
  readonly keys: string[] = []; // for addresses: a module's number differs between ranks
  readonly counterpart = new Map<number, number>([[NONE, NONE]]);
  readonly microBatches: number[];
  private readonly counted: Set<number>;
  private readonly shown = new Map(PHASES.map((phase) => [phase, [] as number[]]));
  private readonly doubtful = new Set<number>();

  constructor(readonly calls: Columns) {
    this.microBatches = [...new Set(calls.micro)].filter((number) => number !== NONE);
    this.counted = new Set(calls.counted);
    const models: number[] = [];
    calls.modules.forEach(({ parent, path }, module) => {
      models.push(parent === NONE ? this.childrenOf(NONE).length : models[parent]);
      this.keys.push(`${models[module]}:${path}`);
      this.children.set(module, []);
      this.childrenOf(parent).push(module);
    });
  }

  // Needs the calls' states, which the reference takes from the suspect.
  tally() {
    const { modules, module, state } = this.calls;
    for (let at = NONE; at < modules.length; at++) this.counts.set(at, noCounts());
    module.forEach((owner, call) => {
      const group = this.group(call);
      if (group !== "hidden") this.shownIn(this.phase(call)).push(call);
      this.countsOf(this.home(call))[group]++;
      // An output in backward is a checkpoint's repeat of one that forward has shown.
      const isOutput = this.kind(call) === "exit" && this.phase(call) === PHASES[0];
      if (state[call] === NOT_JUDGED || (group === "unchecked" && isOutput)) {
        this.doubtful.add(owner);
      }
    });
    for (let at = modules.length - 1; at >= 0; at--) {
      const [own, above] = [this.countsOf(at), this.countsOf(modules[at].parent)];
      for (const group of Object.keys(own) as Group[]) above[group] += own[group];
    }
  }

  childrenOf = (module: number) => this.children.get(module) ?? [];
  shownIn = (phase: string) => this.shown.get(phase) as number[];
  countsOf = (module: number) => this.counts.get(module) as Counts;
  group = (call: number) => index.states[this.calls.state[call]][1];
  isCounted = (call: number) => this.counted.has(call);
  kind = (call: number) => this.calls.signatures[this.calls.signature[call]].kind;
  name = (call: number) => this.calls.names[this.calls.name[call]];
  phase = (call: number) => PHASES[Math.max(this.calls.phase[call] - 2, 0)];
  parent = (module: number) => (module === NONE ? NONE : this.calls.modules[module].parent);

  // What a module is handed is its caller's doing.
  home(call: number): number {
    const { module, phase } = this.calls;
    const isHanded = this.group(call) === "cause" && this.kind(call) === "enter" && phase[call] > 0;
    return isHanded ? this.parent(module[call]) : module[call];
  }

  location(call: number): string {
    const place = this.calls.places[this.calls.place[call]];
    return place ? `${fileName(place[1])}:${place[2]}` : "";
  }

  path(module: number): string {
    const found = this.calls.modules[module];
    return found ? found.path || found.type || "(root)" : "outside the model";
  }

  shortName(module: number): string {
    const found = this.calls.modules[module];
    return found ? found.name || found.type || "(root)" : "whole step";
  }

  lineage(module: number): number[] {
    return module === NONE ? [NONE] : [...this.lineage(this.parent(module)), module];
  }

  // A test of whether a module is this one or lies in it.
  inside(module: number): (other: number) => boolean {
    const flags: boolean[] = [];
    for (const { parent } of this.calls.modules)
      flags.push(flags.length === module || flags[parent]);
    return (other) => module === NONE || !!flags[other];
  }

  moduleGroup(module: number): Group {
    const group = summedUp(this.countsOf(module));
    return group === "agrees" && this.doubtful.has(module) ? "unchecked" : group;
  }
}

export const noCounts = (): Counts => ({
  cause: 0,
  victim: 0,
  agrees: 0,
  plain: 0,
  unchecked: 0,
  hidden: 0,
});

// A call with no counterpart is covered by those after it, so it does not make the rest unchecked.
export const summedUp = (counts: Counts): Group =>
  (["cause", "victim", "agrees", "plain"] as const).find((group) => counts[group]) ?? "unchecked";

export interface Step {
  key: string; // "rank/step"
  rank: number;
  sides: Side[];
  withTensors: Set<number>;
  hasTokens: boolean;
  isRebatched: boolean;
}

export function openStep(rank: number, number: number, data: StepData): Step {
  const { hasTokens, isRebatched } = data;
  const sides = data.sides.map((columns) => new Side(columns));
  const [ours, theirs] = sides;
  for (const [own, other] of data.modulePairs) {
    ours.counterpart.set(own, other);
    theirs.counterpart.set(other, own);
  }
  theirs?.calls.partner.forEach((partner, call) => {
    if (partner === NONE) return;
    for (const column of ["state", "level", "bound"] as const) {
      theirs.calls[column][call] = ours.calls[column][partner] as number;
    }
  });
  for (const side of sides) side.tally();
  const withTensors = new Set(data.withTensors);
  return { key: `${rank}/${number}`, rank, sides, withTensors, hasTokens, isRebatched };
}

// The selected call, or its counterpart if it is the reference's.
export const suspectsCall = (step: Step, { side, call }: { side: number; call: number }) =>
  side ? (step.sides[1].calls.partner[call] ?? NONE) : call;
