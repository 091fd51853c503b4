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
  const typed = composer.draft();
  if (!typed.text && !typed.files.length) return;
  const [conversation, turn, reply] = [turns, asTurn(typed), new Reply()];
  const shown = question(turn);
  ui.chat.append(shown, reply.node);
  composer.clear();
  scrollToEnd();
  running = new AbortController();
  ui.send.textContent = "Stop";
  let problem = "";
  try {
    await chat(requestBody([...conversation, turn], settings()), key(), running.signal, reply);
  } catch (error) {
    if (error.name !== "AbortError") problem = withFileName(error.message, [...conversation, turn]);
  }
  running = null;
  ui.send.textContent = "Send";
  if (conversation !== turns) return; // a new chat has begun
  if (reply.hasBegun || reply.finishReason) {
    reply.finish(problem);
    turns.push({ ...turn, answer: reply.text });
  } else {
    // The server may not have accepted its files, and in the history they would fail every turn.
    shown.remove();
    reply.node.remove();
    composer.restore(typed);
    composer.complain(problem);
  }
}

// Errors name a file by its place in the request, where each turn is two messages.
function withFileName(message, sent) {
  const place = /^messages\[(\d+)\]\.content\[(\d+)\]/;
  return message.replace(place, (whole, index, part) => sent[index / 2]?.files[part]?.name ?? whole);
}

// Of the question being written, or else of the last one that was sent.
function showCode() {
  const typed = composer.draft();
  const isEmpty = !typed.text && !typed.files.length;
  const shown = isEmpty && turns.length ? [...turns.slice(0, -1), asTurn(turns.at(-1))] : [...turns, asTurn(typed)];
  const write = ui.language.value === "curl" ? asCurl : asPython;
  ui.snippet.value = write(shown, settings(), new URL("v1", location.href).href);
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
  turns = [];
  ui.chat.replaceChildren(ui.welcome);
  composer.clear();
};
ui.showCode.onclick = ui.language.onchange = showCode;
ui.closeCode.onclick = () => ui.code.close();
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = async () => {
  await attach(ui.files.files);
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
