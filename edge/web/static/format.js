// Formats times, errors and the fields of a recording's row.

const SOURCE_LABELS = {
  microphone: "Microphone",
  file: "Imported file",
  array: "From a program",
  unknown: "Unknown source",
};

// Each value is [label, CSS class, explanation].
export const STATES = {
  pending: ["Checking…", "", "Its signatures are being checked."],
  signed: ["Signed", "", "Your device signed every byte. The optics have not been checked yet."],
  verified: ["Verified", "success", "Your device signed it, and its light passed through your mask."],
  unattested: ["Unattested", "warning", "It is signed, but not proved to have passed through your mask."],
  incomplete: ["Incomplete", "warning", "Part of it is missing. The rest is authentic, and plays."],
  damaged: ["Damaged", "danger", "Only its authentic parts play. Use another copy if you have one."],
  "unknown-signer": ["Unknown signer", "danger", "Another device than yours signed it."],
  "no-key": ["No key", "warning", "None of the open keys decrypts it."],
  unreadable: ["Unreadable", "danger", "The file cannot be read as a recording. Use another copy if you have one."],
};

const dateFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export function formatTime(seconds, fractionDigits = 0) {
  const scale = 10 ** fractionDigits;
  const truncated = Math.floor(seconds * scale + 1e-6) / scale;
  const hours = Math.floor(truncated / 3600);
  const minutes = String(Math.floor(truncated / 60) % 60);
  const remainder = (truncated % 60).toFixed(fractionDigits);
  const prefix = hours ? `${hours}:${minutes.padStart(2, "0")}` : minutes;
  return `${prefix}:${truncated % 60 < 10 ? "0" : ""}${remainder}`;
}

/** Return the seconds in `text`, which is [[h:]mm:]ss[.f], or NaN. */
export function parseTime(text) {
  if (!/^(\d+:){0,2}\d+(\.\d*)?$/.test(text.trim())) return NaN;
  return text.split(":").reduce((total, part) => total * 60 + Number(part), 0);
}

export function formatDate(row) {
  const date = new Date(row.started);
  if (Number.isNaN(date.getTime())) return "";
  return dateFormat.format(date) + (row.is_clock_synchronized ? "" : "?");
}

export const formatSource = (row) => SOURCE_LABELS[row.source] ?? "";
export const formatTitle = (row) => row.title || row.name;
export const joinFields = (...fields) => fields.filter(Boolean).join(" · ");

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${count.toLocaleString()} ${count === 1 ? singular : plural}`;
}

/** Return a transcription's progress in steps of 5%, since a live region announces each change. */
export function formatProgress(task) {
  return `${Math.floor((20 * task.completed_seconds) / (task.total_seconds || 1)) * 5}%`;
}

export function formatError(error) {
  if (!error) return "";
  // A message may start with a path, whose case must not change.
  const capitalize = (text) => text.replace(/^[a-z](?=[a-z]*\s)/, (letter) => letter.toUpperCase());
  const sentences = [error.message, error.hint].filter(Boolean);
  const text = sentences.map((sentence) => capitalize(sentence).replace(/\.?$/, ".")).join(" ");
  // The directory of a bundle or a key is omitted, since the list shows only file names.
  return text.replace(/(?<!\S)\S*\/(?=[^\s/]+\.(?:lmic|npz)\b)/g, "").replace(/`([^`]+)`/g, "“$1”");
}
