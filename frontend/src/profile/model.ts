// What `trainprobe profile --json` prints, as far as the page shows it.
export type Times = Record<string, number | undefined>;

export interface Holder {
  name: string;
  blocks: number;
  bytes: number;
}

interface Peak {
  allocated_bytes: number | null;
  reserved_bytes: number | null;
  is_lower_bound: boolean;
}

export interface Rank {
  rank: number;
  device: number;
  basis: string;
  mean_step: Times;
  across_ranks: { waiting_us: number; transferring_us: number; last_in: number; of: number } | null;
  memory: {
    component: string;
    peaks: Record<string, Peak>;
    alive_at_peak: Holder[];
    by_module: Holder[];
    earlier_bytes: number;
  } | null;
}

export interface Link {
  type: string;
  source: number | null;
  target: number | null;
  megabytes: number;
  transit_ms: number;
  lost_ms: number;
}

export interface Change {
  name: string;
  baseline_us: number;
  us: number;
  change_us: number;
}

export interface Cost {
  name: string;
  time_us: number;
  forward_us: number;
  backward_us: number;
  idle_us: number;
  flop: number;
}

export interface Call {
  operator: string;
  shapes: string;
  dtype: string;
  time_us: number;
  flop: number;
  bytes: number | null;
  tflops: number;
  gb_per_s: number;
  bound: string | null;
  share_of_peak: number | null;
}

interface Finding {
  kind: string;
  time_us: number;
  where: string;
  detail: string;
  advice: string;
  ranks: number[];
}

export const PLACES = {
  layers: "layers",
  modules: "modules",
  sources: "source lines",
  operators: "operators",
};
export type Place = keyof typeof PLACES;

export interface Profile extends Record<Place, Cost[]> {
  status: string;
  step: { time_us: number };
  plain_step_us: number | null;
  findings: Finding[];
  devices: string[];
  roofline: {
    peak: Record<string, number | null>; // TFLOP/s by dtype, and GB/s of "memory"
    operators: Call[];
  } | null;
  ranks: Rank[];
  slow_ranks: number[];
  links: Link[];
  kernels: Record<string, { name: string; count: number; total_us: number }[]>;
  against?: Record<Place | "parts" | "account" | "kernels", Change[]> & {
    problem: string;
    step: Change;
    cause: Change | null;
    kernels_by: string;
    is_of_slowest_rank: boolean;
  };
  // What viewer/profiles.py adds:
  stepParts: Record<string, Times>[]; // by place in `ranks`, and step
  accountParts: [kind: string, time_us: number][];
  kernelTotals: Record<string, number>;
  notes: Record<"findings" | "account" | "roofline", string[]>;
  withMemory: number[];
  traceBytes: number;
}

export const MANY_RANKS = 12; // more do not fit their box

// Places in `ranks`. Where the list scrolls, the slow ones come first, to be in sight.
export function rankOrder({ ranks, slow_ranks }: Profile): number[] {
  const isLater = (at: number) => ranks.length > MANY_RANKS && !slow_ranks.includes(ranks[at].rank);
  return [...ranks.keys()].sort((a, b) => Number(isLater(a)) - Number(isLater(b)));
}

export const PARTS: Record<string, string> = {
  computing_us: "computing",
  exposed_communication_us: "communication not overlapped",
  copy_us: "copying",
  idle_us: "idle",
};
