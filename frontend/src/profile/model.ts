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

export interface Profile {
  ranks: Rank[];
  parts: Times[]; // of each rank's mean step
  slow_rank: number | null;
  links: Link[];
  kernels: Record<string, { name: string; count: number; total_us: number }[]>;
  against?: { problem: string; step: Change; parts: Change[]; kernels: Change[] };
  withMemory: number[];
  traceBytes: number;
}

export const PARTS: Record<string, string> = {
  computing_us: "computing",
  exposed_communication_us: "communication not overlapped",
  copy_us: "copying",
  idle_us: "idle",
};
