// Each group has a shape of its own, so that colour is never needed.
import { type Group, index, isComparison } from "./model";

export const SHAPES: Record<Group, string> = {
  cause:
    "M-4.5-6.4 0-1.9 4.5-6.4 6.4-4.5 1.9 0 6.4 4.5 4.5 6.4 0 1.9-4.5 6.4-6.4 4.5-1.9 0-6.4-4.5Z",
  victim: "M0-5.2 5.6 4.6H-5.6Z",
  agrees: "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0Z",
  plain: "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0Z",
  unchecked: "M-4.5-4.5h9v9h-9ZM-3-3v6h6v-6Z",
  hidden: "M-4-.7h8v1.4h-8Z",
};

export const WORDS: Record<Group, string> = {
  cause: "cause",
  victim: isComparison || index.question === "compare" ? "victim" : "NaN or Inf",
  agrees: "agrees",
  plain: "finite",
  unchecked: isComparison ? "not compared" : "no values",
  hidden: "view",
};

export const GROUPS: Group[] = ["cause", "victim", isComparison ? "agrees" : "plain", "unchecked"];

export const Sign = ({ group }: { group: Group }) => (
  <svg class={`sign ${group}`} viewBox="-7 -7 14 14" role="img" aria-label={WORDS[group]}>
    <path d={SHAPES[group]} />
  </svg>
);
