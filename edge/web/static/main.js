// The entry point: unlocking, locking, and polling the session.

import { requestJson } from "./api.js";
import { closeRecording } from "./detail.js";
import { addListener, getElement, setText, sleep } from "./dom.js";
import { confirmLeaving, showFields } from "./editor.js";
import { formatError } from "./format.js";
import { hasPendingRows, loadRows, showTranscriptionLink } from "./list.js";
import { closePlayer, isPlaying } from "./player.js";
import { isRecording, restoreRecorder } from "./recorder.js";
import { showTranscriptionTask } from "./transcript.js";
import "./verify.js";

const POLL_MILLISECONDS = 700;
let isUnlocked = false;
let hasRecentInput = false;
let hasConnectionError = false;

function showView(viewId) {
  for (const id of ["loading", "unlock", "keyless", "library"]) getElement(id).hidden = id !== viewId;
}

function showUnlockForm() {
  if (!getElement("unlock").hidden) return;
  showView("unlock");
  setText("unlock-error", "");
  getElement("unlock-cancel").hidden = !isUnlocked;
  getElement("passphrase").focus();
}

async function showLibrary(session) {
  isUnlocked = true;
  getElement("lock").hidden = false;
  getElement("record-open").hidden = !session.can_record;
  await loadRows();
  showView("library");
  await restoreRecorder();
}

/** Reload, which discards all audio and text that the page holds. */
function discardPage() {
  showFields(null, {});
  location.reload();
}

async function pollSession() {
  const isActive = hasRecentInput || isPlaying() || isRecording();
  hasRecentInput = false;
  if (isUnlocked && isActive) await requestJson("POST", "activity");
  const wasUnlocked = isUnlocked;
  const session = await requestJson("GET", "session");
  if (wasUnlocked !== isUnlocked) return;
  if (!session.has_keys) showView("keyless");
  else if (session.is_locked) isUnlocked ? discardPage() : showUnlockForm();
  else if (!isUnlocked) await showLibrary(session);
  else {
    showTranscriptionLink(session.transcription);
    await showTranscriptionTask(session.transcription);
    if (hasPendingRows()) await loadRows();
  }
}

addListener("unlock", "submit", async (event) => {
  event.preventDefault();
  const [input, button] = [getElement("passphrase"), getElement("unlock-submit")];
  Object.assign(button, { disabled: true, textContent: "Unlocking…" });
  setText("unlock-error", "");
  try {
    await showLibrary(await requestJson("POST", "unlock", { passphrase: input.value }));
    input.value = "";
    getElement("search").focus();
  } catch (error) {
    setText("unlock-error", formatError(error));
    input.select();
  }
  Object.assign(button, { disabled: false, textContent: "Unlock" });
});
addListener("lock", "click", async () => {
  if (!(await confirmLeaving())) return;
  await requestJson("POST", "lock");
  discardPage();
});
addListener("add-passphrase", "click", () => closeRecording().then(showUnlockForm));
addListener("unlock-cancel", "click", () => {
  getElement("passphrase").value = "";
  showView("library");
  getElement("search").focus();
});
for (const eventType of ["pointerdown", "pointermove", "keydown", "input", "wheel"]) {
  addEventListener(eventType, () => (hasRecentInput = true), { passive: true });
}

while (true) {
  try {
    await pollSession();
    if (hasConnectionError) discardPage();
    setText("page-error", "");
  } catch (error) {
    if (error.status === 423) discardPage();
    else setText("page-error", formatError(error));
    // Nothing can lock the page once the server has stopped, so its contents are removed.
    if (error.status === 0) {
      hasConnectionError = true;
      closePlayer();
      showView(null);
      for (const id of ["list", "matches", "transcript"]) getElement(id).replaceChildren();
    }
  }
  await sleep(POLL_MILLISECONDS);
}
