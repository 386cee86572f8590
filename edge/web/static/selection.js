// The selected span, and its export as an excerpt or in an anonymized voice.

import { buildSpanPath, sendRequest } from "./api.js";
import { addListener, createElement, getElement, setText } from "./dom.js";
import { formatError, formatTime, parseTime } from "./format.js";

const inputs = [getElement("selection-start"), getElement("selection-end")];
const EXPORT_MESSAGES = {
  excerpt: "Saved excerpt.wav, unencrypted. To check who signed it, the recipient needs your device.pub.",
  anonymized: "Saved anonymized.wav, unencrypted. The words can still identify the speaker.",
};
let currentRow = null;
let isExporting = false;

/** Return the selected [start, end] in seconds, or null. */
export function getSelectedSpan() {
  const [start, end] = inputs.map((input) => Math.min(parseTime(input.value), currentRow.duration_seconds));
  return start < end ? [start, end] : null;
}

/** Set the bounds that are not undefined. */
export function setSelectedSpan(...bounds) {
  bounds.forEach((seconds, index) => {
    if (seconds !== undefined) inputs[index].value = formatTime(seconds, 2);
  });
  renderSelection();
}

export function resetSelection(row) {
  currentRow = row;
  for (const input of inputs) input.value = "";
  renderSelection();
}

function renderSelection(message) {
  const span = getSelectedSpan();
  for (const type of Object.keys(EXPORT_MESSAGES)) {
    getElement(`save-${type}`).disabled = !span || isExporting;
  }
  const defaultMessage = span
    ? `${(span[1] - span[0]).toFixed(1)} s selected. An excerpt has the real voice and a proof. An anonymized file has neither.`
    : "To quote, drag across the waveform or select words in the transcript.";
  setText("selection-status", message ?? defaultMessage);
  getElement("save-signer").hidden = message !== EXPORT_MESSAGES.excerpt;
}

async function saveResponse(response, fileName) {
  const href = URL.createObjectURL(await response.blob());
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function exportSelection(type) {
  isExporting = true;
  setText("player-error", "");
  renderSelection("Preparing the file…");
  let message;
  try {
    const response = await sendRequest("POST", buildSpanPath(currentRow, type, ...getSelectedSpan()));
    // The name is fixed, since a title or a bundle's name could identify the speaker.
    await saveResponse(response, `${type}.wav`);
    message = EXPORT_MESSAGES[type];
  } catch (error) {
    setText("player-error", formatError(error));
  }
  isExporting = false;
  renderSelection(message);
}

addListener("save-signer", "click", () =>
  sendRequest("GET", `recordings/${currentRow.id}/signer`)
    .then((response) => saveResponse(response, "device.pub"))
    .catch((error) => setText("player-error", formatError(error))),
);
for (const input of inputs) input.addEventListener("input", () => renderSelection());
for (const type of Object.keys(EXPORT_MESSAGES)) {
  addListener(`save-${type}`, "click", () => exportSelection(type));
}
