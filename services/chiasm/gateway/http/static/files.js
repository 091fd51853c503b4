// Reads a chosen file. As in the API, its bytes say what it is, and not its name or type.

const SAMPLE_BYTES = 2 ** 20;

// The first rule that fits a file's start decides. The server reads anything else as a document.
const SIGNATURES = [
  ["image", /^(\x89PNG|\xff\xd8\xff|GIF8|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP|.{4}ftyp(avi[fs]|hei|hev|m[is]f1))/s],
  ["audio", /^(RIFF.{4}WAVE|OggS|fLaC|ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])/s],
  ["video", /^(.{4}(ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|RIFF.{4}AVI|FLV\x01|0&\xb2u|\0\0\0?\x01|G[@-_].{186}G)/s],
];
// How MP4 and WebM, which may hold only sound, name their tracks.
const SOUND = /hdlr.{8}soun|\x86.A_[A-Z]/s;
const PICTURES = /hdlr.{8}vide|\x86.V_[A-Z]/s;

async function asCharacters(blob) {
  return Array.from(new Uint8Array(await blob.arrayBuffer()), (byte) => String.fromCharCode(byte)).join("");
}

export async function kindOf(file) {
  const start = await asCharacters(file.slice(0, SAMPLE_BYTES));
  const kind = SIGNATURES.find(([, signature]) => signature.test(start))?.[0] ?? "document";
  if (kind !== "video") return kind;
  const ends = start + (await asCharacters(file.slice(-SAMPLE_BYTES)));
  return SOUND.test(ends) && !PICTURES.test(ends) ? "audio" : "video";
}

export function readAsUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
