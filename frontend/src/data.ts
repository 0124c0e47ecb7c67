// Answers by key: from the page itself, or from the server that sent it.
import { useEffect, useState } from "preact/hooks";

export interface Summary {
  status: string;
  tone: string;
  title: string;
  lines: string[];
}

export interface Index {
  view: string;
  paths: string[];
  summary: Summary;
  isServed: boolean;
  roles?: string[];
}

export const index: Index = JSON.parse(document.getElementById("index")?.textContent ?? "{}");

const KEPT = 80; // answers, besides steps, which are large
const KEPT_STEPS = 2;
const cache = new Map<string, Promise<unknown>>();
const parsed = new Promise((done) => {
  if (document.readyState === "loading") addEventListener("DOMContentLoaded", done);
  else done(null);
});

export function bytesOf(base64: string): Uint8Array<ArrayBuffer> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

export const floatsOf = (base64: string) => new Float32Array(bytesOf(base64).buffer);
export const doublesOf = (base64: string) => new Float64Array(bytesOf(base64).buffer);

export async function gzipped(key: string): Promise<Blob> {
  if (index.isServed) {
    const response = await fetch(`data/${key}${location.search}`).catch(() => null);
    if (!response) throw new Error("The server does not answer. Start `trainprobe view` again.");
    if (!response.ok) throw new Error(await response.text());
    return response.blob();
  }
  await parsed;
  if (!document.getElementById("end")) throw new Error("This file is cut short. Copy it again.");
  const text = document.getElementById(key)?.textContent;
  if (!text) throw new Error("This part is not in the file. `trainprobe view` shows every part.");
  return new Blob([bytesOf(text)]);
}

export const unzipped = (blob: Blob) => blob.stream().pipeThrough(new DecompressionStream("gzip"));

export function load<T>(key: string): Promise<T> {
  const answer =
    cache.get(key) ??
    gzipped(key).then(async (blob) => {
      const data = await new Response(unzipped(blob)).json();
      if (data.problem) throw new Error(data.problem);
      return data;
    });
  cache.delete(key);
  cache.set(key, answer);
  answer.catch(() => cache.delete(key));
  const keys = [...cache.keys()];
  const steps = keys.filter((each) => each.startsWith("step/"));
  for (const old of [...keys.slice(0, -KEPT), ...steps.slice(0, -KEPT_STEPS)]) cache.delete(old);
  return answer as Promise<T>;
}

export interface Loading<T> {
  data?: T;
  problem?: string;
}

// Never hands back the result of an earlier `name`, which would be shown under the wrong title.
export function useResult<T>(name: string, work: () => Promise<T>): Loading<T> {
  const [result, setResult] = useState<Loading<T> & { name?: string }>({});
  useEffect(() => {
    let isWanted = true;
    work().then(
      (data) => isWanted && setResult({ name, data }),
      (error) => isWanted && setResult({ name, problem: error.message }),
    );
    return () => {
      isWanted = false;
    };
  }, [name]);
  return result.name === name ? result : {};
}

export const useData = <T>(key: string) => useResult<T>(key, () => load(key));

export function download(name: string, blob: Blob) {
  const link = Object.assign(document.createElement("a"), { download: name });
  link.href = URL.createObjectURL(blob);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
