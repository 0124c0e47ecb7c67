// Numbers follow schema/numerals.py and report/profile_costs.py, so that a page and the terminal
// agree. None is rounded to 0, 1 or 100%, which would say "none" or "equal".

export const count = (number: number) => number.toLocaleString("en-US");

export const counted = (number: number, noun: string) =>
  `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const scientific = (number: number) => (number ? number.toExponential(1) : "0");

export function figure(number: number | string | null | undefined, digits = 4): string {
  if (typeof number !== "number") return number ?? "";
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "" : "NaN or Inf";
  const size = Math.abs(number);
  const short = Number(number.toPrecision(digits));
  if (Math.abs(short) === 1 && size !== 1 && digits < 17) return figure(number, digits + 1);
  return size && (size < 1e-3 || size >= 1e6) ? short.toExponential() : String(short);
}

// With as many digits as tell the numbers apart, up to those of a float64.
export function toldApart(numbers: number[], text = figure as Writer): string[] {
  for (let digits = 4; ; digits++) {
    const texts = numbers.map((number) => text(number, digits));
    if (digits >= 15 || new Set(texts).size === new Set(numbers).size) return texts;
  }
}

export type Writer = (number: number, digits?: number) => string;

export function duration(microseconds: number): string {
  const size = Math.abs(microseconds);
  if (size >= 1e6) return `${fixed(microseconds / 1e6, 2, false)} s`;
  if (size >= 1e3) return `${fixed(microseconds / 1e3, 1, false)} ms`;
  if (size >= 10) return `${fixed(microseconds, 0, false)} us`;
  return `${significant(Number(microseconds.toFixed(3)), 2)} us`;
}

// Unlike toFixed, it rounds a half to the even digit, as Python does.
function fixed(number: number, decimals: number, useGrouping = true): string {
  const exact = number.toFixed(decimals + 30);
  const isTie = /50{29}$/.test(exact);
  const lower = exact.slice(0, decimals ? -30 : -31);
  const text = isTie && /[02468]$/.test(lower) ? lower : number.toFixed(decimals);
  return useGrouping ? text.replace(/^-?\d+/, (whole) => count(Number(whole))) : text;
}

// Of a number below 10 ** digits.
function significant(number: number, digits: number): number {
  const decimals = digits - 1 - Math.floor(Math.log10(Math.abs(number)));
  return number && Number(fixed(number, Math.min(decimals, 20), false));
}

export function memorySize(number: number): string {
  if (number < 2 ** 10) return `${number} B`;
  return number < 2 ** 20
    ? `${fixed(number / 2 ** 10, 1)} KiB`
    : `${fixed(number / 2 ** 20, 1)} MiB`;
}

// For an axis, which has no room for more.
export function bytes(number: number, digits = 4): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), 3);
  return `${figure(number / 1024 ** power, digits)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// A library's file has its package.
export const fileName = (path: string) =>
  /.*[\\/](?:site|dist)-packages[\\/](.+)/.exec(path)?.[1] ??
  path.split(/[\\/]/).findLast(Boolean) ??
  path;

// Whether a text holds the query, in which a star stands for any characters.
export function holds(text: string, query: string): boolean {
  const lower = text.toLowerCase();
  let from = 0;
  return query
    .toLowerCase()
    .split("*")
    .every((part) => {
      const at = lower.indexOf(part, from);
      from = at + part.length;
      return at >= 0;
    });
}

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

export function percent(part: number, decimals = 1): string {
  const [share, least] = [Number(part.toFixed(9)), 10 ** -decimals];
  const text = fixed(100 * share, decimals, false);
  if (Number(text) === 0 && share > 0) return `<${least}%`;
  if (Number(text) === 100 && share !== 1) return `>${share < 1 ? 100 - least : 100}%`;
  return `${text}%`;
}

// Nothing for 0, which stands for a count that is not known.
export function rate(number: number): string {
  if (!(number > 0 && Number.isFinite(number))) return "";
  return number < 100 ? String(significant(number, 3)) : fixed(number, 0);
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
