// Builds the bundle that ships in the package. With --check, only says whether it is up to date.
import { readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const { outputFiles, metafile } = await build({
  entryPoints: { viewer: "src/main.tsx" },
  outdir: "../src/trainprobe/viewer/bundle",
  bundle: true,
  minify: true,
  target: "es2022",
  legalComments: "none",
  metafile: true,
  write: false,
});

// Every page holds a copy of the libraries, so their licences travel in the script.
const names = Object.keys(metafile.inputs).map((path) =>
  path.match(/^node_modules\/(@[^/]+\/)?[^/]+/),
);
const notices = [...new Set(names.filter(Boolean).map(([folder]) => folder))]
  .sort()
  .map((folder) => {
    const licence = readFileSync(`${folder}/LICENSE`, "utf8").replaceAll("\r", "").trim();
    return `/*! ${folder.replace("node_modules/", "")}\n${licence}\n*/\n`;
  });

for (const { path, text } of outputFiles) {
  const whole = path.endsWith(".js") ? notices.join("") + text : text;
  if (/<\/(script|style)|<!--/i.test(whole)) throw new Error(`${path} cannot be put into a page`);
  if (!process.argv.includes("--check")) {
    writeFileSync(path, whole);
  } else if (readFileSync(path, "utf8") !== whole) {
    console.error(`${path} does not match its source. Run \`npm run build\` in frontend/.`);
    process.exitCode = 1;
  }
}
