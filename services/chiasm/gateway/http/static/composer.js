// The next question: its text, its files, and the line for errors above them.

import { takes } from "./picker.js";
import { element, preview, ui } from "./views.js";

let files = [];

export function complain(message) {
  ui.error.textContent = message;
  ui.error.hidden = !message;
}

export const draft = () => ({ text: ui.text.value.trim(), files });

export function clear() {
  ui.text.value = "";
  show([]);
  complain("");
}

// Puts a question that got no answer back, before whatever has been added since.
export function restore(question) {
  ui.text.value = [question.text, ui.text.value].filter(Boolean).join("\n");
  show([...question.files, ...files]);
}

export async function attach(chosen, maxBodyBytes) {
  const problems = [];
  for (const file of [...chosen]) {
    if (!takes(kindOf(file))) {
      problems.push(`${ui.model.value} does not take files like ${file.name}.`);
      continue;
    }
    const tooLarge = (file.size * 4) / 3 > maxBodyBytes; // as base64
    const url = !tooLarge && (await readAsUrl(file));
    if (url) show([...files, { name: file.name, url, kind: kindOf(file) }]);
    else problems.push(`${file.name} ${tooLarge ? "is too large for this server" : "cannot be read"}.`);
  }
  complain(problems.join(" "));
}

function kindOf({ type }) {
  if (type === "application/pdf") return "pdf";
  return ["video", "audio"].find((kind) => type.startsWith(`${kind}/`)) ?? "image";
}

function readAsUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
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
  ui.attachments.replaceChildren(...previews);
}
