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
  steps: Times[];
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
  account: { kind: string; time_us: number }[];
  devices: string[];
  roofline: {
    flop: number;
    tflops: number;
    share_of_peak: number | null;
    uncounted_us: number;
    peak: Record<string, number | null>; // TFLOP/s by dtype, and GB/s of "memory"
    operators: Call[];
  } | null;
  ranks: Rank[];
  parts: Times[]; // of each rank's mean step
  slow_rank: number | null;
  links: Link[];
  kernels: Record<string, { name: string; count: number; total_us: number }[]>;
  against?: Record<Place | "parts" | "account" | "kernels", Change[]> & {
    problem: string;
    step: Change;
    cause: Change | null;
    kernels_by: string;
  };
  withMemory: number[];
  traceBytes: number;
}

export const PARTS: Record<string, string> = {
  computing_us: "computing",
  exposed_communication_us: "communication not overlapped",
  copy_us: "copying",
  idle_us: "idle",
};
