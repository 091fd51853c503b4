// The conversation, and what the controls do to it.

import { chat, describeServer, listModels } from "./api.js";
import * as composer from "./composer.js";
import * as picker from "./picker.js";
import { asCurl, asPython, requestBody } from "./requests.js";
import { Reply, question, scrollToEnd, ui } from "./views.js";

const RECONNECT_MS = 2000;

let turns = [];
let server = {};
let detailChosen = false;
let running = null; // the AbortController of the answer under way
let lastSent = null; // the latest request's turns and settings
let wasTooLong = false; // the question in the composer did not fit this chat
let reconnecting;
let numConnects = 0;

const key = () => ui.key.value.trim();
const settings = () => ({ model: ui.model.value, temperature: server.temperature, detail: ui.detail.value });

// Tries again while a model is down, or the chosen one has no encoder, on whose device the usual
// detail depends.
async function connect() {
  clearTimeout(reconnecting);
  const attempt = ++numConnects;
  let isComplete = false;
  try {
    const models = await listModels(key());
    if (attempt !== numConnects) return; // the user has chosen again meanwhile
    picker.show(models);
    const described = await describeServer(key(), ui.model.value);
    if (attempt !== numConnects) return;
    server = described;
    ui.connection.textContent = "";
    if (!detailChosen) ui.detail.value = server.encoder_device === "cpu" ? "low" : "auto";
    isComplete = models.every((model) => model.ready) && (server.encoder_device || !picker.takes("image"));
  } catch (error) {
    if (attempt !== numConnects) return;
    ui.connection.textContent = error.message;
    isComplete = error.cause === 401;
  }
  if (!isComplete) reconnecting = setTimeout(connect, RECONNECT_MS);
}

const asTurn = ({ text, files }) => ({ text: text || ui.text.placeholder, files });

async function send() {
  running = new AbortController();
  ui.send.textContent = "Stop";
  if ((await composer.loaded()) && !running.signal.aborted) await ask(composer.draft());
  running = null;
  ui.send.textContent = "Send";
}

async function ask(typed) {
  if (!typed.text && !typed.files.length) return;
  const [conversation, turn, reply] = [turns, asTurn(typed), new Reply()];
  const [sent, shown] = [[...conversation, turn], question(turn)];
  ui.chat.append(shown, reply.node);
  composer.clear();
  scrollToEnd();
  lastSent = [sent, settings()];
  let error = { message: "" };
  try {
    await chat(requestBody(...lastSent), key(), running.signal, reply);
  } catch (caught) {
    if (caught.name !== "AbortError") error = caught;
  }
  if (conversation !== turns) return; // a new chat has begun
  const [problem, refusedFile] = withFileName(error.message, sent);
  wasTooLong = error.cause === "context_length_exceeded";
  if (reply.hasBegun || reply.finishReason) {
    reply.finish(problem);
    turns.push({ ...turn, answer: reply.text });
  } else {
    // The server may not have accepted its files, and in the history they would fail every turn.
    shown.remove();
    reply.node.remove();
    composer.complain(problem);
    composer.restore(typed, refusedFile);
  }
}

// Errors name a file by its place in the request, where each turn is two messages.
function withFileName(message, sent) {
  const [place, index, part] = message.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  const file = sent[index / 2]?.files[part];
  return [file ? file.name + message.slice(place.length) : message, file];
}

// Of the question being written, or else of the last one that was sent.
function showCode() {
  const typed = composer.draft();
  const isEmpty = !typed.text && !typed.files.length;
  const request = (isEmpty || running) && lastSent ? lastSent : [[...turns, asTurn(typed)], settings()];
  const write = ui.language.value === "curl" ? asCurl : asPython;
  ui.snippet.value = write(...request, new URL("v1", location.href).href);
  ui.copyCode.textContent = "Copy";
  if (!ui.code.open) ui.code.showModal();
  ui.snippet.select();
}

const attach = (files) => files.length && composer.attach(files, server.max_body_bytes);

ui.send.onclick = (event) => {
  if (event.detail > 1) return; // the second click of a double click would stop the answer
  running ? running.abort() : send();
};
ui.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
};
ui.clear.onclick = () => {
  running?.abort();
  wasTooLong ? composer.complain("") : composer.clear();
  composer.forgetEarlierFiles();
  [turns, lastSent, wasTooLong] = [[], null, false];
  ui.chat.replaceChildren(ui.welcome);
};
ui.showCode.onclick = ui.language.onchange = showCode;
ui.copyCode.onclick = () => {
  ui.snippet.select();
  // navigator.clipboard needs HTTPS, which a gateway on a private network often lacks.
  if (document.execCommand("copy")) ui.copyCode.textContent = "Copied";
};
ui.closeCode.onclick = () => ui.code.close();
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = () => {
  attach(ui.files.files);
  ui.files.value = "";
};
ui.detail.onchange = () => (detailChosen = true);
ui.key.onchange = connect;
ui.model.onchange = () => {
  picker.fitControls();
  connect();
};
window.onbeforeunload = (event) => {
  if (turns.length || running) event.preventDefault(); // the browser then asks
};
document.onpaste = (event) => attach(event.clipboardData.files);
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  attach(event.dataTransfer.files);
};
connect();
