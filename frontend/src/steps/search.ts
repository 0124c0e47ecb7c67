// Searches take the patterns of the command line's options, as capture/selection.py reads them.
import { fileName } from "../format";
import { index, type Side } from "./model";

type Test<T> = (item: T) => boolean;
const STAR = null;

// Python's fnmatch. A regular expression could take minutes over a pattern with many stars.
export function patternTest(pattern: string): Test<string> {
  const parts = (pattern.match(/\[(?:!.|[^!])[^\]]*\]|./gsu) ?? []).map(partTest);
  return (name) => {
    // The numbers of parts that can have taken in the characters so far.
    const onward = (reached: number[]) => {
      const all = new Set(reached);
      for (const at of all) if (parts[at] === STAR) all.add(at + 1);
      return [...all];
    };
    let reached = onward([0]);
    for (const letter of name) {
      const next = (at: number) => (parts[at] === STAR ? at : parts[at]?.(letter) ? at + 1 : []);
      reached = onward(reached.flatMap(next));
    }
    return name === pattern || reached.includes(parts.length);
  };
}

function partTest(part: string): Test<string> | typeof STAR {
  if (part === "*") return STAR;
  if (part === "?") return () => true;
  if ([...part].length === 1) return (letter) => letter === part;
  const isNegated = part[1] === "!";
  const ranges = [...part.slice(isNegated ? 2 : 1, -1).matchAll(/(.)(?:-(.))?/gsu)];
  return (letter) =>
    ranges.some(([, low, high = low]) => low <= letter && letter <= high) !== isNegated;
}

// As in schema/run.py: a path, and that path without its wrappers, from the outermost on.
function spellings(path: string): string[] {
  const isWrapper = (part = "") => index.wrapperNames.includes(part);
  const [found, parts] = [[path], path.split(".")];
  while (!isWrapper(parts.at(-1)) && parts.some(isWrapper)) {
    parts.splice(parts.findIndex(isWrapper), 1);
    found.push(parts.join("."));
  }
  return found;
}

// Every word must match, and one of its parts between commas. A part that matches nothing as a
// pattern is looked for as text, so that half a name finds something too.
function search(
  items: number[],
  query: string,
  byPattern: (matches: Test<string>) => Test<number>,
  byText: (has: Test<string>) => Test<number>,
): number[] {
  const testOf = (part: string) => {
    const matches = patternTest(part);
    const exact = byPattern((name) => spellings(name).some(matches));
    const lower = part.toLowerCase();
    return items.some(exact) ? exact : byText((text) => text.toLowerCase().includes(lower));
  };
  const words = query.replace(/\s*,\s*/g, ",").match(/\S*[^\s,]\S*/g) ?? [];
  const tests = words.map((word) => word.split(",").filter(Boolean).map(testOf));
  return items.filter((item) => tests.every((any) => any.some((test) => test(item))));
}

// A module that matches includes all that it contains.
function modulesLike({ calls }: Side, matches: Test<string>): boolean[] {
  const inside: boolean[] = [];
  for (const { path, parent } of calls.modules) inside.push(inside[parent] || matches(path));
  return inside;
}

const modulesWith = ({ calls }: Side, has: Test<string>) =>
  calls.modules.map(({ path, type }) => has(`${path} ${type}`));

export function searchModules(side: Side, query: string): number[] {
  const among = (flags: boolean[]) => (module: number) => flags[module];
  return search(
    [...side.calls.modules.keys()],
    query,
    (matches) => among(modulesLike(side, matches)),
    (has) => among(modulesWith(side, has)),
  );
}

export function searchCalls(side: Side, query: string): number[] {
  const { calls } = side;
  const byPattern = (matches: Test<string>) => {
    const modules = modulesLike(side, matches);
    const operators = calls.signatures.map(({ operatorNames }) => operatorNames.some(matches));
    const isTensor = (call: number) => {
      const { tensorName } = calls.signatures[calls.signature[call]];
      const path = calls.modules[calls.module[call]]?.path;
      return tensorName !== null && matches(path ? `${path}.${tensorName}` : tensorName);
    };
    return (call: number) =>
      modules[calls.module[call]] || operators[calls.signature[call]] || isTensor(call);
  };
  const byText = (has: Test<string>) => {
    const [names, modules] = [calls.names.map(has), modulesWith(side, has)];
    const places = calls.places.map(([, file, line, , text]) =>
      has(`${fileName(file)}:${line} ${text}`),
    );
    return (call: number) =>
      names[calls.name[call]] || modules[calls.module[call]] || places[calls.place[call]];
  };
  return search([...calls.module.keys()], query, byPattern, byText);
}
