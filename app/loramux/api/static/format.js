// Numbers and names, for people.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const formatCount = (count) => count.toLocaleString("en");

export const countOf = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatRate = (rate) =>
  rate.toLocaleString("en", { maximumFractionDigits: rate < 10 ? 1 : 0 });

export const formatDuration = (ms) =>
  Math.round(ms) < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;

export function formatBytes(bytes) {
  // What would round to 1024 of one unit is 1 of the next.
  const reaches = (_, index) => bytes >= (1023.5 / 1024) * 1024 ** index;
  const power = Math.max(0, BYTE_UNITS.findLastIndex(reaches));
  const amount = bytes / 1024 ** power;
  return `${Number(amount.toFixed(amount < 100 ? 1 : 0))}\u00a0${BYTE_UNITS[power]}`;
}

/** Only nothing is 0%, and only everything is 100%. */
export function formatShare(part, whole) {
  const percent = (100 * part) / whole;
  if (percent > 0 && percent < 0.1) return "<0.1%";
  if (percent > 99.9 && percent < 100) return ">99.9%";
  return `${Number(percent.toFixed(1))}%`;
}

/** Enough of it for `name@version`. */
export const formatVersion = (version) => version.slice(0, 8);

export const formatTime = (seconds) => new Date(1000 * seconds).toLocaleString();

/** "" for a name that is no split. */
export function formatSplit(split) {
  if (!split) return "";
  const total = split.reduce((sum, side) => sum + side.weight, 0);
  const sides = split.map(({ adapter, weight }) => {
    const short = adapter.replace(/@([0-9a-f]+)$/, (_, version) => `@${formatVersion(version)}`);
    return `${formatShare(weight, total)} to ${formatName(short)}`;
  });
  return sides.join(", ");
}

/** In quotes if it begins or ends with a character that leaves no mark. */
export function formatName(name) {
  const isBlank = (character) => /[\s\p{Default_Ignorable_Code_Point}\u2800]/u.test(character);
  return isBlank(name.at(0)) || isBlank(name.at(-1)) ? `“${name}”` : name;
}
