// The page's state in its address, as in `run.html#tick=30&agent=Ada`, and the listeners to changes.

/** A list of listeners. Those added within `Signal.collect` can be removed together. */
class Signal {
  static removals = null;
  listeners = new Set();

  /** Calls `build`. Gives its result, and a function that removes the listeners that it added. */
  static collect(build) {
    const [outer, removals] = [Signal.removals, []];
    Signal.removals = removals;
    try {
      return [build(), () => removals.forEach((remove) => remove())];
    } finally {
      Signal.removals = outer;
    }
  }

  add(listener) {
    const own = (...values) => listener(...values);
    this.listeners.add(own);
    Signal.removals?.push(() => this.listeners.delete(own));
  }

  emit(...values) {
    for (const listener of [...this.listeners]) listener(...values);
  }
}

/** Browsers refuse a flood of changes to the address. */
const ADDRESS_PAUSE_MS = 350;

const address = {
  values: new URLSearchParams(location.hash.slice(1)),
  moved: new Signal(),
  timer: null,
  replacedAt: -ADDRESS_PAUSE_MS,

  /** The text under this name, or null. */
  get(name) {
    return this.values.get(name);
  },

  /** Null removes a name. Back undoes the change, unless `step` is false. */
  set(changes, { step = true } = {}) {
    const values = new URLSearchParams(this.values);
    for (const [name, value] of Object.entries(changes))
      if (value === null) values.delete(name);
      else values.set(name, value);
    if (`${values}` === `${this.values}`) return;
    if (step) {
      this.write();
      this.note("pushState", values);
    } else {
      const pause = this.replacedAt + ADDRESS_PAUSE_MS - performance.now();
      this.timer ??= setTimeout(() => this.write(), pause);
    }
    this.values = values;
  },

  /** `listener` is called after Back, Forward or an edit of the address, and not after `set`. */
  onChange(listener) {
    this.moved.add(listener);
  },

  write() {
    if (this.timer === null) return;
    this.note("replaceState", this.values);
    clearTimeout(this.timer);
    Object.assign(this, { timer: null, replacedAt: performance.now() });
  },

  /** A page inside a notebook has no address of its own. */
  note(method, values) {
    if (location.protocol !== "about:") history[method](null, "", `#${values}`);
  },
};

addEventListener("popstate", () => {
  clearTimeout(address.timer);
  Object.assign(address, { timer: null, values: new URLSearchParams(location.hash.slice(1)) });
  address.moved.emit();
});
addEventListener("beforeunload", () => address.write());
