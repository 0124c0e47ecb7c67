export const count = (number: number) => number.toLocaleString("en-US");

export const counted = (number: number, noun: string) =>
  `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const scientific = (number: number) => (number ? number.toExponential(1) : "0");

export function figure(number: number | string | null | undefined, digits = 4): string {
  if (typeof number !== "number") return number ?? "";
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "" : "NaN or Inf";
  const size = Math.abs(number);
  const short = Number(number.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e6) ? short.toExponential() : String(short);
}

export function duration(microseconds: number): string {
  const size = Math.abs(microseconds);
  if (size >= 1e6) return `${(microseconds / 1e6).toFixed(2)} s`;
  if (size >= 1e3) return `${(microseconds / 1e3).toFixed(1)} ms`;
  return `${microseconds.toFixed(size && size < 10 ? 1 : 0)} µs`;
}

export function bytes(number: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), 3);
  return `${Number((number / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// A library's file has its package.
export const fileName = (path: string) =>
  /.*[\\/](?:site|dist)-packages[\\/](.+)/.exec(path)?.[1] ??
  path.split(/[\\/]/).findLast(Boolean) ??
  path;

// Math.max(...many) overflows the stack.
export function extent(numbers: Iterable<number | null>): [number, number] {
  let [low, high] = [Infinity, -Infinity];
  for (const number of numbers) {
    if (number !== null && Number.isFinite(number)) {
      low = Math.min(low, number);
      high = Math.max(high, number);
    }
  }
  return [low, high];
}

export const pixels = (sizes: Record<string, number>) =>
  Object.fromEntries(Object.entries(sizes).map(([name, size]) => [name, `${size}px`]));

export const percent = (share: number, decimals = 1) => `${(100 * share).toFixed(decimals)}%`;

// Nothing for 0, which stands for a count that is not known.
export function rate(number: number): string {
  if (!(number > 0 && Number.isFinite(number))) return "";
  return number < 100 ? figure(number, number < 1 ? 2 : 3) : count(Math.round(number));
}

// As in "0-3, 6".
export function spans(numbers: number[]): string {
  const runs: number[][] = [];
  for (const number of numbers.toSorted((a, b) => a - b)) {
    const last = runs.at(-1);
    if (last?.at(-1) === number - 1) last[1] = number;
    else runs.push([number]);
  }
  return runs.map((run) => run.join("-")).join(", ");
}
