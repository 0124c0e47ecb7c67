// Entries of a file for --mapping, as formats/mapping.py reads them. The suspect's name comes first.
export type Entry = [ours: string, theirs: string];
export type Paths = Set<string>[]; // of the modules, by side

const MOST_STARS = 4;
const stars = (name: string) => name.split("*").length - 1;

// `*` stands for one part of a path, and is carried over to the other side.
function translator([ours, theirs]: Entry): (path: string) => string | undefined {
  const literal = (text: string) => text.replace(/[\\^$.+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(`^${ours.split("*").map(literal).join("([^.]+)")}$`);
  return (path) => {
    const parts = pattern.exec(path)?.slice(1);
    return parts && theirs.replaceAll("*", () => parts.shift() as string);
  };
}

// For each of the suspect's paths that the entries pair: the reference's, and the entry that did it.
export function pairedBy(entries: Entry[], paths: Paths): Map<string, [string, Entry]> {
  const exactFirst = entries.toSorted((a, b) => Math.sign(stars(a[0])) - Math.sign(stars(b[0])));
  const found = new Map<string, [string, Entry]>();
  const seen = new Set<string>(); // an entry that fits takes a path even if it leads nowhere
  for (const entry of exactFirst) {
    const translate = translator(entry);
    for (const path of paths[0]) {
      const target = seen.has(path) ? undefined : translate(path);
      if (target === undefined) continue;
      seen.add(path);
      if (paths[1].has(target)) found.set(path, [target, entry]);
    }
  }
  return found;
}

// Why --mapping would refuse it, if it would.
export function flawOf(entry: Entry, paths: Paths): string {
  if (stars(entry[0]) !== stars(entry[1]) || stars(entry[0]) > MOST_STARS) {
    return `Give both names the same number of *, ${MOST_STARS} at most.`;
  }
  return pairedBy([entry], paths).size ? "" : "This pairs no modules.";
}

// With a star for each number that both paths have, in the same order.
export function forEveryLayer(entry: Entry): Entry {
  const [ours, theirs] = entry.map((path) => path.split("."));
  let [next, left] = [0, MOST_STARS];
  ours.forEach((part, at) => {
    const other = /^\d+$/.test(part) && left ? theirs.indexOf(part, next) : -1;
    if (other < 0) return;
    [ours[at], theirs[other], next, left] = ["*", "*", other + 1, left - 1];
  });
  return [ours.join("."), theirs.join(".")];
}

// A later entry overrules those before it. One that it leaves nothing to pair goes, as --mapping
// would refuse it. One that never paired anything here stays: it may be meant for another rank.
export function merged(given: Entry[], added: Entry[], paths: Paths): Entry[] {
  let entries = given;
  for (const entry of added) {
    const fresh = pairedBy([entry], paths);
    const taken = new Set([entry[1], ...[...fresh.values()].map(([target]) => target)]);
    const stays = ([ours, theirs]: Entry) =>
      ours !== entry[0] && !fresh.has(ours) && !taken.has(theirs);
    entries = [entry, ...entries.filter(stays)];
  }
  const used = new Set([...pairedBy(entries, paths).values()].map(([, entry]) => entry));
  return entries.filter((entry) => used.has(entry) || !pairedBy([entry], paths).size);
}

// A JSON string is a YAML string too, whatever it holds.
export const asYaml = (entries: Entry[]) =>
  entries.map((entry) => `${entry.map((name) => JSON.stringify(name)).join(": ")}\n`).join("");

export function entriesIn(text = "[]"): Entry[] {
  try {
    return JSON.parse(text).filter(
      ([ours, theirs]: unknown[]) =>
        typeof ours === "string" &&
        typeof theirs === "string" &&
        stars(ours) === stars(theirs) &&
        stars(ours) <= MOST_STARS,
    );
  } catch {
    return []; // an address that was cut short
  }
}
