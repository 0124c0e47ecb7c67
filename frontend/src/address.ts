// The selection lives in the address, so that links and the back button keep it.
import { useLayoutEffect, useRef, useState } from "preact/hooks";

export type Changes = Record<string, string | number | null>;

export function go(changes: Changes, isPassing = false) {
  const parts = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) parts.delete(name);
    else parts.set(name, String(value));
  }
  history[isPassing ? "replaceState" : "pushState"](null, "", `#${parts}`);
  dispatchEvent(new HashChangeEvent("hashchange"));
}

export function useAddress() {
  const [hash, setHash] = useState(location.hash);
  useLayoutEffect(() => {
    const follow = () => setHash(location.hash);
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  const parts = new URLSearchParams(hash.slice(1));
  return {
    text: (name: string) => parts.get(name) ?? undefined,
    number: (name: string) =>
      /^\d+$/.test(parts.get(name) ?? "") ? Number(parts.get(name)) : undefined,
  };
}

export function useKeys(actions: Record<string, () => void>) {
  const latest = useRef(actions);
  latest.current = actions;
  // Before the paint, or a key pressed at first sight is lost.
  useLayoutEffect(() => {
    const press = (event: KeyboardEvent) => {
      // Not in a menu, which has the focus after each choice and is seldom typed into.
      const isTyping = (event.target as Element).matches?.("input:not([type=checkbox]), textarea");
      if (isTyping && event.key === "Escape") (event.target as HTMLElement).blur();
      const action = latest.current[event.key];
      if (action && !(isTyping || event.ctrlKey || event.metaKey || event.altKey)) {
        event.preventDefault();
        action();
      }
    };
    addEventListener("keydown", press);
    return () => removeEventListener("keydown", press);
  }, []);
}
