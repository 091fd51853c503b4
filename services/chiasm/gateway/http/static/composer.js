// The next question: its text, its files, and the line for errors above them.

import { kindOf, readAsUrl } from "./files.js";
import { takes } from "./picker.js";
import { element, following, preview, ui } from "./views.js";

let files = []; // each is { name, loading }, and once it has been read also { url, kind }
const urlsByName = new Map(); // of the whole chat

export function complain(message) {
  following(() => {
    ui.error.textContent = message;
    ui.error.hidden = !message;
  });
}

export const draft = () => ({ text: ui.text.value.trim(), files: files.filter((file) => file.url) });

// Waits for the files that are being read, and tells whether all could be.
export async function loaded() {
  let isWhole = true;
  for (let file; (file = files.find(({ url }) => !url)); ) isWhole = (await file.loading) && isWhole;
  return isWhole;
}

export function clear() {
  ui.text.value = "";
  show([]);
  complain("");
}

export function forgetEarlierFiles() {
  urlsByName.clear();
  for (const { name, url } of draft().files) urlsByName.set(name, url);
}

// Puts a question that got no answer back, before whatever has been added since.
export function restore(question, refusedFile) {
  ui.text.value = [question.text, ui.text.value].filter(Boolean).join("\n");
  show([...question.files, ...files]);
  const figure = ui.attachments.children[files.indexOf(refusedFile)];
  figure?.classList.add("refused");
  figure?.scrollIntoView({ block: "nearest" });
}

export function attach(chosen, maxBodyBytes) {
  const problems = [];
  complain("");
  for (const source of [...chosen]) {
    const file = { name: source.name };
    show([...files, file]);
    file.loading = read(source, maxBodyBytes).then(
      (content) => {
        Object.assign(file, content, { name: distinctName(file.name, content.url) });
        show(files);
        return true;
      },
      (error) => {
        problems.push(error instanceof DOMException ? `${file.name} cannot be read.` : error.message);
        show(files.filter((other) => other !== file));
        complain(problems.join(" "));
        return false;
      },
    );
  }
}

async function read(file, maxBodyBytes) {
  if ((file.size * 4) / 3 > maxBodyBytes) throw new Error(`${file.name} is too large for this server.`); // as base64
  const kind = await kindOf(file);
  if (!takes(kind)) throw new Error(`${ui.model.value} does not take files like ${file.name}.`);
  return { kind, url: await readAsUrl(file) };
}

// Browsers call every pasted picture image.png, and copied code finds a file by its name.
function distinctName(given, url) {
  let name = given;
  for (let n = 2; (urlsByName.get(name) ?? url) !== url; n++) name = given.replace(/(\.[^.]*)?$/, (end) => ` (${n})${end}`);
  urlsByName.set(name, url);
  return name;
}

function show(list) {
  files = list;
  const previews = list.map((file) => {
    const onclick = () => {
      show(files.filter((other) => other !== file));
      complain("");
      ui.text.focus();
    };
    return preview(file, element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, "×"));
  });
  following(() => ui.attachments.replaceChildren(...previews));
}
