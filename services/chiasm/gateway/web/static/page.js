// The conversation, and what the controls do to it.

import { chat, describeServer } from "./api.js";
import { Reply, element, preview, question } from "./views.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const key = () => ui.key.value.trim();

let history = [];
let attachments = [];
let server = {};
let detailChosen = false;
let running = null; // the AbortController of the answer under way

function complain(message) {
  ui.error.textContent = message;
  ui.error.hidden = !message;
}

async function connect() {
  try {
    server = await describeServer(key());
    ui.model.textContent = server.model;
    if (!detailChosen) ui.detail.value = server.encoder_device === "cpu" ? "low" : "auto";
    complain("");
  } catch (error) {
    complain(error.message);
  }
}

function setAttachments(list) {
  attachments = list;
  const previews = list.map((attachment) => {
    const onclick = () => setAttachments(attachments.filter((other) => other !== attachment));
    return preview(attachment, element("button", { type: "button", ariaLabel: "Remove", onclick }, "×"));
  });
  ui.attachments.replaceChildren(...previews);
}

async function attach(files) {
  complain("");
  for (const file of [...files]) {
    if ((file.size * 4) / 3 > server.max_body_bytes) {
      complain(`${file.name} is too large for this server.`);
      continue;
    }
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error) complain(`${file.name} cannot be read.`);
    else setAttachments([...attachments, { name: file.name, url: reader.result, isVideo: file.type.startsWith("video/") }]);
  }
}

function message(text, media) {
  const parts = media.map(({ url, isVideo }) => {
    const type = isVideo ? "video_url" : "image_url";
    return { type, [type]: { url, detail: ui.detail.value } };
  });
  return { role: "user", content: [...parts, { type: "text", text }] };
}

async function send() {
  const [typed, media, conversation] = [ui.text.value.trim(), attachments, history];
  if (!typed && !media.length) return;
  const text = typed || ui.text.placeholder;
  const [asked, shown, reply] = [message(text, media), question(text, media), new Reply()];
  const scroll = () => (ui.chat.scrollTop = ui.chat.scrollHeight);
  ui.chat.append(shown, reply.node);
  ui.text.value = "";
  setAttachments([]);
  complain("");
  scroll();
  running = new AbortController();
  ui.send.textContent = "Stop";
  try {
    const onDelta = (delta) => {
      const following = ui.chat.scrollHeight - ui.chat.scrollTop - ui.chat.clientHeight < 200;
      reply.add(delta);
      if (following) scroll();
    };
    const body = { messages: [...conversation, asked], temperature: server.temperature };
    const result = await chat(body, key(), running.signal, onDelta).catch((error) => {
      if (error.name !== "AbortError") throw error;
      return { finishReason: "stopped" };
    });
    reply.finish(result);
    conversation.push(asked, { role: "assistant", content: reply.text });
  } catch (error) {
    // The turn goes back to the composer: in the history it would fail every later one too.
    shown.remove();
    reply.node.remove();
    ui.text.value ||= typed;
    setAttachments([...media, ...attachments]);
    const place = new RegExp(`^messages\\[${conversation.length}\\]\\.content\\[(\\d+)\\]`);
    complain(error.message.replace(place, (whole, index) => media[index]?.name ?? whole));
  } finally {
    running = null;
    ui.send.textContent = "Send";
    scroll();
  }
}

ui.composer.onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : send();
};
ui.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
};
ui.clear.onclick = () => {
  running?.abort();
  history = [];
  ui.chat.replaceChildren(ui.welcome);
  complain("");
};
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = () => attach(ui.files.files).then(() => (ui.files.value = ""));
ui.detail.onchange = () => (detailChosen = true);
ui.key.onchange = connect;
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
