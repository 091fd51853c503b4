// The list of models, and the controls that depend on what the chosen one takes.

import { element, ui } from "./views.js";

const KINDS = {
  image: { word: "pictures", accept: "image/*,.heic,.pdf,text/*" },
  video: { word: "clips", accept: "video/*" },
  audio: { word: "sound", accept: "audio/*" },
};

let models = [];

const kindsOf = (model) => Object.keys(KINDS).filter((kind) => model?.input_modalities?.includes(kind) ?? true);
const chosenKinds = () => kindsOf(models.find(({ id }) => id === ui.model.value));

export const takes = (kind) => chosenKinds().includes(kind === "document" ? "image" : kind);

const chats = (model) => (model.task ?? "generate") === "generate";

function label(model) {
  if (!chats(model)) return `${model.id} (does not chat)`;
  if (!model.ready) return `${model.id} (not ready)`;
  return `${model.id} (${kindsOf(model).map((kind) => KINDS[kind].word).join(", ") || "text only"})`;
}

export function show(listed) {
  if (listed.map(label).join() === models.map(label).join()) return; // or an open list would close
  models = listed;
  const chosen = models.find(({ id }) => id === ui.model.value) ?? models.find((model) => model.ready && chats(model));
  const option = (model) =>
    element("option", { value: model.id, selected: model === chosen, disabled: !chats(model) }, label(model));
  ui.model.replaceChildren(...models.map(option));
  fitControls();
}

export function fitControls() {
  const kinds = chosenKinds();
  ui.model.title = ui.model.value;
  ui.files.accept = kinds.map((kind) => KINDS[kind].accept).join();
  ui.attach.disabled = !kinds.length;
  ui.detail.disabled = !takes("image");
  const aboutSound = takes("audio") ? "What is in this recording?" : "Your message";
  ui.text.placeholder = takes("image") ? "What is in this picture?" : aboutSound;
}
