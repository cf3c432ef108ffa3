// Which words of two texts differ. The browser finds the words, so it works in scripts that have no spaces.

export const MAX_WORDS = 3000; // of each text, between its first and last difference; any more count as changed

const segmenter = new Intl.Segmenter(undefined, { granularity: "word" });

/** For each text, its runs as `{ text, isChanged }`. Joined, they are the text. */
export function differences(first, second) {
  const sides = [first, second].map(words);
  const kept = commonWords(...sides.map((side) => side.map((word) => word.trimEnd() + lineBreaks(word))));
  return sides.map((side, at) => runs(side, kept[at]));
}

/** Each word or sign with the space after it, so that spaces alone never count as a match. */
function words(text) {
  const found = [];
  for (const { segment } of segmenter.segment(text)) {
    if (found.length && !segment.trim()) found[found.length - 1] += segment;
    else found.push(segment);
  }
  return found;
}

function lineBreaks(word) {
  return word.replace(/[^\n]/g, "");
}

/** The places, in each, of a longest common subsequence. */
function commonWords(a, b) {
  const kept = [new Set(), new Set()];
  const keep = (inA, inB) => {
    kept[0].add(inA);
    kept[1].add(inB);
  };
  let start = 0;
  let endA = a.length;
  let endB = b.length;
  for (; start < endA && start < endB && a[start] === b[start]; start++) keep(start, start);
  while (start < endA && start < endB && a[endA - 1] === b[endB - 1]) keep(--endA, --endB);

  const rows = Math.min(endA - start, MAX_WORDS);
  const columns = Math.min(endB - start, MAX_WORDS);
  // longest[i][j] is how many words the two share from their i-th and j-th on.
  const longest = Array.from({ length: rows + 1 }, () => new Uint16Array(columns + 1));
  const matches = (i, j) => a[start + i] === b[start + j];
  for (let i = rows - 1; i >= 0; i--) {
    for (let j = columns - 1; j >= 0; j--) {
      longest[i][j] = matches(i, j)
        ? longest[i + 1][j + 1] + 1
        : Math.max(longest[i + 1][j], longest[i][j + 1]);
    }
  }
  for (let i = 0, j = 0; i < rows && j < columns;) {
    if (matches(i, j)) keep(start + i++, start + j++);
    else if (longest[i + 1][j] >= longest[i][j + 1]) i++;
    else j++;
  }
  return kept;
}

function runs(side, kept) {
  const found = [];
  side.forEach((word, at) => {
    const isChanged = !kept.has(at);
    if (found.at(-1)?.isChanged === isChanged) found.at(-1).text += word;
    else found.push({ text: word, isChanged });
  });
  return found;
}
