// What keeps a reader's place, and the focus, while parts of a page are replaced.
import type { ComponentChildren } from "preact";
import { useRef } from "preact/hooks";
import { type Loading, useResult } from "../data";

// A browser scrolls back when a page gets shorter, so the page never ends above the window's end.
export function keepScrollPosition() {
  const hold = () => {
    const { scrollTop, clientHeight, scrollHeight } = document.documentElement;
    const end = Math.min(scrollTop + clientHeight, scrollHeight);
    document.body.style.minHeight = scrollTop > 0 ? `${end}px` : "";
  };
  addEventListener("scroll", hold, { passive: true });
}

// The last result stays until the next has come, so it must hold all that its titles need.
export function useHeld<T>(
  name: string,
  work: () => Promise<T>,
): Loading<T> & { isStale: boolean } {
  const state = useResult(name, work);
  const held = useRef<T>(undefined);
  const isStale = !(state.data || state.problem);
  if (!isStale) held.current = state.data;
  return { ...state, data: held.current, isStale };
}

// A button that is removed or disabled loses the focus, so this one only looks disabled.
export function Action(props: { isOff: boolean; press: () => void; children: ComponentChildren }) {
  return (
    <button type="button" aria-disabled={props.isOff} onClick={() => props.isOff || props.press()}>
      {props.children}
    </button>
  );
}
