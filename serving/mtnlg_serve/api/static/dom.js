/** An element. Strings among its children become text nodes, never markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function template(id) {
  return document.getElementById(id).content.cloneNode(true);
}

/** Shows a message in the node, or hides the node if there is none. */
export function showMessage(node, message) {
  node.textContent = message;
  node.hidden = !message;
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
