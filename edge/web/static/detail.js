// Opens one recording: its metadata, verification state, player, fields and transcript.

import { requestJson } from "./api.js";
import { addListener, getElement, setText } from "./dom.js";
import { confirmLeaving, showFields } from "./editor.js";
import { formatDate, formatError, formatSource, joinFields, STATES } from "./format.js";
import { createBadge, getRow, listEvents, selectRow, updateRow } from "./list.js";
import { closePlayer, openPlayer, playFrom } from "./player.js";
import { showTranscript } from "./transcript.js";

// Verifying the optics decodes every exposure, so a longer recording waits for a click.
const MAX_AUTOMATIC_VERIFICATION_SECONDS = 60;
const verifyingIds = new Set();
let currentId = null;

export async function openRecording({ id, startSeconds }) {
  if (id === currentId && startSeconds !== undefined) return playFrom(startSeconds);
  if (!(await confirmLeaving())) return;
  showDetail(id);
  getElement("detail").focus();
  // Sound does not wait for the transcript, which can be large.
  const isLoaded = getRow(id)?.is_loaded;
  if (isLoaded) openPlayer(getRow(id), startSeconds);
  try {
    const recording = await requestJson("GET", `recordings/${id}`);
    if (id !== currentId) return;
    const { row } = recording;
    if (!isLoaded) openPlayer(row, startSeconds);
    updateRow(row);
    showFields(id, recording);
    showTranscript(id, recording.transcript);
    getElement("sidecar").hidden = Boolean(recording.sidecar_error);
    getElement("reset-sidecar").hidden = !recording.is_sidecar_damaged;
    getElement("add-passphrase").hidden = !recording.can_unlock;
    if (row.started && !row.is_grant) setText("detail-error", formatError(recording.sidecar_error));
    if (row.duration_seconds <= MAX_AUTOMATIC_VERIFICATION_SECONDS && !row.is_optics_checked) {
      await verifyOptics(id);
    }
  } catch (error) {
    if (id === currentId) setText("detail-error", formatError(error));
  }
}

function showDetail(id) {
  currentId = id;
  closePlayer();
  selectRow(id);
  showFields(null, {});
  setText("detail-error", "");
  getElement("state-details").open = false;
  for (const name of ["player", "sidecar", "reset-sidecar", "add-passphrase"]) {
    getElement(name).hidden = true;
  }
  getElement("detail").hidden = !id;
  getElement("no-selection").hidden = Boolean(id);
  renderSummary();
}

function renderSummary() {
  const row = getRow(currentId);
  if (!row) return;
  getElement("state").replaceChildren(createBadge(row));
  const hasWrongClock = row.is_clock_synchronized === false;
  const date = formatDate(row).replace(/\?$/, "") + (hasWrongClock ? " (clock not synchronized)" : "");
  setText("metadata", joinFields(date, formatSource(row), row.is_simulated && "Simulated optics", row.name));
  setText("state-explanation", STATES[row.state][2]);
  setText("state-error", formatError(row.error));
  getElement("state-details").hidden = !row.error;
  if (row.error && !row.started) getElement("state-details").open = true;
  const isVerifying = verifyingIds.has(row.id);
  const hidden = Boolean(!row.started || row.is_optics_checked);
  Object.assign(getElement("verify-optics"), { hidden, disabled: isVerifying });
  setText("verify-optics", isVerifying ? "Verifying the optics…" : "Verify the optics");
  getElement("grant-notice").hidden = !row.is_grant;
  getElement("shortcuts").hidden = !row.started;
}

async function verifyOptics(id) {
  if (verifyingIds.has(id)) return;
  verifyingIds.add(id);
  renderSummary();
  try {
    updateRow(await requestJson("POST", `recordings/${id}/verify`));
  } catch (error) {
    if (id === currentId) setText("detail-error", formatError(error));
  }
  verifyingIds.delete(id);
  renderSummary();
}

export async function closeRecording() {
  if (!(await confirmLeaving())) return;
  showDetail(null);
  getElement("search").focus();
}

listEvents.addEventListener("open", (event) => openRecording(event.detail));
listEvents.addEventListener("change", renderSummary);
addListener("verify-optics", "click", () => verifyOptics(currentId));
addListener("back", "click", closeRecording);
addListener("reset-sidecar", "click", () =>
  requestJson("POST", `recordings/${currentId}/reset-sidecar`).then(
    () => openRecording({ id: currentId }),
    (error) => setText("detail-error", formatError(error)),
  ),
);
