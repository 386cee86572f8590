// DOM helpers. Text is always inserted as text nodes, never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Set the text of element `id` only if it differs, since a live region announces each change. */
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) element.textContent = text;
}

export function addListener(id, eventType, listener) {
  getElement(id).addEventListener(eventType, listener);
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
