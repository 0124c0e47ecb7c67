// The pieces that every view is put together from.
import type { ComponentChildren } from "preact";
import { index, type Loading } from "../data";

type Children = { children?: ComponentChildren };

export function Page({ controls, children }: Children & { controls?: ComponentChildren }) {
  const roles = index.roles ?? (index.paths.length > 1 ? ["reference", "suspect"] : [""]);
  const short = (path: string) => path.split("/").filter(Boolean).slice(-2).join("/") || path;
  return (
    <>
      <header>
        <b class="brand">trainprobe</b>
        {index.paths.map((path, side) => (
          <span class="input" title={path}>
            <small>{roles[side]}</small> {short(path)}
          </span>
        ))}
        <span class="controls">{controls}</span>
      </header>
      <main>{children}</main>
    </>
  );
}

// `title` and `lines` stand in for those of the summary.
export function Verdict(
  props: Children & { aside?: ComponentChildren; title?: string; lines?: string[] },
) {
  const { status, tone, title, lines, children, aside } = { ...index.summary, ...props };
  return (
    <section class={`card verdict ${tone}`} aria-label="Verdict">
      {aside}
      <h1>
        <span class="status">{status}</span> {title}
      </h1>
      {children}
      <Lines lines={lines} />
    </section>
  );
}

export const Lines = ({ lines }: { lines: string[] }) => (
  <>
    {lines.map((line) => (
      <p class={lineClass(line)}>{withCode(line.trim())}</p>
    ))}
  </>
);

const withCode = (text: string) =>
  text.split(/`(trainprobe [^`]*)`/).map((part, at) => (at % 2 ? <code>{part}</code> : part));

function lineClass(line: string): string {
  if (/^(Not checked|Not applied|Warning):/.test(line)) return "gap";
  return /^( {2}|Cause:|Also)/.test(line) ? "" : "quiet";
}

export function Card(
  props: Children & { title: string; tools?: ComponentChildren; class?: string },
) {
  return (
    <section class={`card ${props.class ?? ""}`} aria-label={props.title}>
      <div class="head">
        <h2>{props.title}</h2>
        <span class="controls">{props.tools}</span>
      </div>
      {props.children}
    </section>
  );
}

export const Empty = ({ children }: Children) => <p class="empty">{children}</p>;

export function Pending({ state }: { state: Loading<unknown> }) {
  return (
    <p class="empty" role={state.problem ? "alert" : "status"}>
      {state.problem ?? "Loading…"}
    </p>
  );
}

export function Select<T extends string | number>(props: {
  label: string;
  value: T;
  options: (T | [T, string])[];
  pick: (value: T) => void;
}) {
  const pairs = props.options.map((each) => (Array.isArray(each) ? each : ([each, each] as const)));
  const chosen = pairs.findIndex(([value]) => value === props.value);
  if (pairs.length === 1 && chosen === 0) {
    return (
      <span class="choice">
        {props.label} <b>{pairs[0][1]}</b>
      </span>
    );
  }
  return (
    <label class="choice">
      {props.label}
      <select
        aria-label={props.label}
        value={chosen}
        onChange={(event) => props.pick(pairs[Number(event.currentTarget.value)][0])}
      >
        {pairs.map(([, text], place) => (
          <option value={place}>{text}</option>
        ))}
      </select>
    </label>
  );
}

export function Tabs(props: { names: string[]; chosen: string; pick: (name: string) => void }) {
  return (
    <span class="tabs">
      {props.names.map((name) => (
        <button type="button" aria-pressed={name === props.chosen} onClick={() => props.pick(name)}>
          {name}
        </button>
      ))}
    </span>
  );
}

export const focusSearch = () => document.getElementById("search")?.focus();

export function Search(props: {
  label: string;
  value: string;
  type: (text: string) => void;
  enter?: () => void;
}) {
  return (
    <input
      type="search"
      id="search"
      aria-label={props.label}
      placeholder={props.label}
      value={props.value}
      onInput={(event) => props.type(event.currentTarget.value)}
      onKeyDown={(event) => event.key === "Enter" && props.enter?.()}
    />
  );
}

export function Button(props: Children & { press: () => void; class?: string; title?: string }) {
  return (
    <button type="button" class={props.class} title={props.title} onClick={props.press}>
      {props.children}
    </button>
  );
}

export const Key = ({ colour, children }: Children & { colour: string }) => (
  <span class="key">
    <i class={`swatch ${colour}`} /> {children}
  </span>
);
