// Saves the title and the notes as they are typed.

import { requestJson } from "./api.js";
import { addListener, getElement, setText } from "./dom.js";
import { formatError } from "./format.js";
import { updateRow } from "./list.js";

const FIELD_NAMES = ["title", "notes"];
const SAVE_DELAY_MILLISECONDS = 500;
let recordingId = null;
// The server's values, which it compares to detect an edit from another tab.
let storedValues = {};
// The inputs' values when they were last loaded or saved. An input normalizes line breaks.
let cleanValues = {};
let saveTimer;
let saveQueue = Promise.resolve();

const findChangedFields = () =>
  FIELD_NAMES.filter((name) => recordingId && getElement(name).value !== cleanValues[name]);

/** Show the fields of `recording`, or disable them if it has none. */
export function showFields(id, recording) {
  [recordingId, storedValues, cleanValues] = [id, {}, {}];
  for (const name of FIELD_NAMES) {
    const input = getElement(name);
    input.disabled = recording[name] === undefined;
    if (name === "title") input.placeholder = input.disabled ? "Recording" : "Add a title";
    input.value = storedValues[name] = recording[name] ?? "";
    cleanValues[name] = input.value;
  }
  getElement("overwrite").hidden = true;
  setText("save-status", "");
}

/** Save the changed fields, and resolve to whether all of them were saved. */
export function saveFields() {
  clearTimeout(saveTimer);
  saveQueue = saveQueue.then(async () => {
    try {
      for (const name of findChangedFields()) {
        const body = { value: getElement(name).value, expected: storedValues[name] };
        const { row, value } = await requestJson("PUT", `recordings/${recordingId}/${name}`, body);
        [storedValues[name], cleanValues[name]] = [value, body.value];
        updateRow(row);
        if (!findChangedFields().length) setText("save-status", "Saved");
      }
      return true;
    } catch (error) {
      setText("save-status", "Not saved");
      setText("detail-error", formatError(error));
      getElement("overwrite").hidden = error.status !== 409;
      return false;
    }
  });
  return saveQueue;
}

/** Save, and resolve to whether the fields may be replaced. */
export async function confirmLeaving() {
  return (await saveFields()) || confirm("Your changes could not be saved. Discard them?");
}

for (const name of FIELD_NAMES) {
  addListener(name, "input", () => {
    setText("save-status", "Saving…");
    clearTimeout(saveTimer);
    saveTimer = setTimeout(saveFields, SAVE_DELAY_MILLISECONDS);
  });
  addListener(name, "change", saveFields);
}
addListener("overwrite", "click", async () => {
  const { title, notes } = await requestJson("GET", `recordings/${recordingId}`);
  storedValues = { title, notes };
  getElement("overwrite").hidden = true;
  setText("detail-error", "");
  await saveFields();
});
addEventListener("beforeunload", (event) => findChangedFields().length && event.preventDefault());
