// The recording dialog: a timer, a level meter, and the screen beside the sensor image.

import { requestJson } from "./api.js";
import { closeRecording, openRecording } from "./detail.js";
import { addListener, getElement, setText, sleep } from "./dom.js";
import { formatError, formatTime } from "./format.js";
import { loadRows } from "./list.js";

const POLL_MILLISECONDS = 150;
const PHASE_MESSAGES = {
  starting: "Preparing the optics. Do not speak yet.",
  recording: "Recording from this computer’s microphone.",
  saving: "Exposing and saving the rest…",
  finished: "Press the button, and speak into this computer’s microphone.",
};
const dialog = getElement("record-dialog");
let phase = "finished";

export const isRecording = () => phase !== "finished";

function renderStatus(status) {
  phase = status.phase;
  setText("record-status", PHASE_MESSAGES[phase]);
  setText("record-toggle", isRecording() ? "Stop and save" : "Start recording");
  setText("record-timer", formatTime(status.elapsed_seconds ?? 0));
  getElement("record-close").disabled = isRecording();
  const level = phase === "recording" ? status.peak_level : 0;
  getElement("record-level").value = 20 * Math.log10(Math.max(level, 1e-3));
  for (const name of ["screen", "sensor"]) {
    const src = status[`${name}_image`];
    Object.assign(getElement(`${name}-image`), src ? { src, hidden: false } : { hidden: true });
  }
}

/** Poll until the recording has been saved, and then open it. */
async function monitorRecording(status) {
  renderStatus(status);
  while (isRecording()) {
    if (!dialog.open) dialog.showModal();
    await sleep(POLL_MILLISECONDS);
    status = await requestJson("GET", "recorder");
    renderStatus(status);
  }
  const silenceError = { message: "the recording is pure silence", hint: "check the microphone" };
  const error = status.error ?? (status.is_silent && silenceError);
  setText("record-error", formatError(error));
  if (!status.id) return;
  if (!error) dialog.close();
  await loadRows();
  await openRecording({ id: status.id });
}

function showFailure(error) {
  renderStatus({ phase: "finished" });
  setText("record-error", formatError(error));
}

/** Show the dialog if a recording is running, as it may be after a reload. */
export async function restoreRecorder() {
  const status = await requestJson("GET", "recorder");
  if (status.phase !== "finished") monitorRecording(status).catch(showFailure);
}

addListener("record-open", "click", async () => {
  await closeRecording();
  renderStatus({ phase });
  dialog.showModal();
});
addListener("record-close", "click", () => dialog.close());
addListener("record-dialog", "cancel", (event) => isRecording() && event.preventDefault());
addListener("record-toggle", "click", () => {
  if (isRecording()) return requestJson("DELETE", "recorder").catch(showFailure);
  setText("record-error", "");
  renderStatus({ phase: "starting" });
  requestJson("POST", "recorder").then(monitorRecording).catch(showFailure);
});
