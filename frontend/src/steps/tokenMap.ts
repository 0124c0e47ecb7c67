// The map of error by token and layer, as viewer/tokens.py writes it, and its words.
import { counted, extent, scientific } from "../format";

type Where = [sequence: number, position: number];

const MOST_TITLES = 20;

export interface Column {
  kind: "compared" | "rerouted";
  tokens: number;
  first: Where;
  last: Where;
}

export interface Unpaired {
  side: number;
  kind: "unmatched" | "padding";
  tokens: number;
  first: [call: number, row: number, column: number];
}

export interface TokenMap {
  noun: string;
  sides: string[]; // the trusted one first
  floor: number;
  worst: number | null; // the column of the token that the verdict names
  columns: Column[];
  unpaired: Unpaired[];
  rows: { module: number; edge: string; isLayer: boolean; calls: number[] }[];
  errors: string;
}

// Neighbouring columns of one sequence, each with its title and its width in columns.
export function stretchesOf({ columns }: TokenMap): [string, number][] {
  const compared = columns.filter(({ kind }) => kind === "compared");
  const numbers = new Set(compared.flatMap(({ first, last }) => [first[0], last[0]]));
  const all = numbers.size > MOST_TITLES && extent(numbers).join(" to ");
  const stretches: [string, number][] = [];
  for (const { kind, first } of columns) {
    const title = kind === "rerouted" ? "set aside" : all || String(first[0]);
    if (stretches.at(-1)?.[0] !== title) stretches.push([title, 0]);
    stretches[stretches.length - 1][1]++;
  }
  return stretches;
}

export function cellText({ noun }: TokenMap, { kind, tokens, first, last }: Column, error: number) {
  const one = ([sequence, position]: Where) =>
    noun === "sample" ? `sample ${sequence}` : `sequence ${sequence}, position ${position}`;
  const end = first[0] === last[0] && noun !== "sample" ? last[1] : one(last);
  const place = tokens > 1 ? `${one(first)} to ${end}` : one(first);
  const size = `${tokens > 1 ? "largest " : ""}error ${scientific(error)}`;
  const found = Number.isNaN(error) ? "not measured" : error === Infinity ? "NaN or Inf" : size;
  return `${place}: ${found}${kind === "rerouted" ? ". Rounding chose another expert" : ""}`;
}

export function unpairedText({ noun, sides }: TokenMap, { side, kind, tokens }: Unpaired): string {
  return kind === "padding"
    ? `${counted(tokens, `padding ${noun}`)} in the ${sides[side]}`
    : `${counted(tokens, noun)} only in the ${sides[side]}`;
}
