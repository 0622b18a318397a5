// Brings the page up to date by changing only what differs from the version before. So whatever the reader or the
// browser has changed stays: a video's position, the focus, scrolling, text in a field, an opened traceback.
const versions = new WeakMap(); // for each node on the page, the one from which it was last updated

function remember(node, version) {
  versions.set(node, version);
  node.childNodes.forEach((child, place) => remember(child, version.childNodes[place]));
  return node;
}

// Siblings are matched by their id or data-key, and otherwise by their order.
function byKey(nodes) {
  const counts = new Map();
  return new Map(nodes.map(node => {
    const name = `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [`${counts.get(name)} ${name}`, node];
  }));
}

// `mustStay` is asked about each element that the new version lacks.
function update(node, version, mustStay) {
  const before = versions.get(node);
  versions.set(node, version);
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== version.data) node.data = version.data;
    return node;
  }
  for (const { name } of before.attributes) if (!version.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of version.attributes) {
    // A video's file is renamed when its rank changes, and a new src would start it again.
    if (before.getAttribute(name) !== value && !(name === "src" && node.readyState)) node.setAttribute(name, value);
  }
  node.removeAttribute("data-outdated");
  updateChildren(node, version, mustStay);
  return node;
}

function updateChildren(parent, version, mustStay) {
  const present = byKey([...parent.childNodes].filter(node => versions.has(node)));
  const wanted = new Set([...byKey([...version.childNodes])].map(([key, child]) =>
    present.has(key) ? update(present.get(key), child, mustStay) : remember(document.importNode(child, true), child)));
  for (const node of [...present.values()].filter(node => !wanted.has(node))) {
    if (node.nodeType === Node.ELEMENT_NODE && mustStay(node)) node.dataset.outdated ??= Date.now();
    else node.remove();
  }
  // An element that is moved loses its scrolling and its focus, so text is moved around it instead.
  let place = parent.firstChild;
  for (const node of wanted) {
    while (place && place !== node && !(wanted.has(place) && place.nodeType === Node.ELEMENT_NODE)) place = place.nextSibling;
    if (place === node) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}
