// A list of any length, of which only the visible rows exist.

import type { ComponentChildren } from "preact";
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { pixels } from "../format";

interface Props {
  label: string;
  length: number;
  height: number; // of a row
  chosen: number;
  row: (place: number) => ComponentChildren;
  pick: (place: number, isPassing: boolean) => void;
  keys?: Record<string, () => void>;
}

export function Rows({ label, length, height, chosen, row, pick, keys }: Props) {
  const box = useRef<HTMLDivElement>(null);
  const [top, setTop] = useState(0);
  const id = useId();
  useLayoutEffect(() => {
    const element = box.current as HTMLElement;
    const offset = chosen * height - element.scrollTop;
    if (chosen >= 0 && (offset < 0 || offset + height > element.clientHeight)) {
      element.scrollTop = chosen * height - element.clientHeight / 2;
    }
    setTop(element.scrollTop);
  }, [chosen]);
  const press = (event: KeyboardEvent) => {
    const targets = { ArrowUp: chosen - 1, ArrowDown: chosen + 1, Home: 0, End: length - 1 };
    const target = targets[event.key as keyof typeof targets];
    if (target === undefined && !keys?.[event.key]) return;
    event.preventDefault();
    if (target >= 0 && target < length) pick(target, true);
    keys?.[event.key]?.();
  };
  const shown = Math.ceil(Math.max(innerHeight, 480) / height) + 10;
  const first = Math.max(Math.min(Math.floor(top / height) - 5, length - shown), 0);
  return (
    <div
      class="rows"
      role="listbox"
      aria-label={label}
      aria-activedescendant={`${id}-${chosen}`}
      tabIndex={0}
      ref={box}
      onScroll={(event) => setTop(event.currentTarget.scrollTop)}
      onKeyDown={press}
    >
      <div style={pixels({ height: length * height })} />
      {Array.from({ length: Math.min(shown, length - first) }, (_, at) => first + at).map(
        (place) => (
          // biome-ignore lint/a11y/useKeyWithClickEvents: the list has the focus and the keys
          <div
            key={place}
            id={`${id}-${place}`}
            role="option"
            tabIndex={-1}
            aria-selected={place === chosen}
            style={pixels({ top: place * height, height })}
            onClick={() => {
              pick(place, false);
              box.current?.focus({ preventScroll: true });
            }}
          >
            {row(place)}
          </div>
        ),
      )}
    </div>
  );
}
