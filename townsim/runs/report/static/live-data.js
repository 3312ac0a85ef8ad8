// A live page's data: the server's status, and each run's ticks and turns, loaded as they are needed.

const TOKEN = new URLSearchParams(location.search).get("token") ?? "";
const RECONNECT_MS = 2000,
  TOTALS_MS = 700;
/** Ticks are loaded and kept by how many agents they hold together. */
const LOADED_TOGETHER = 10_000,
  MOST_KEPT = 300_000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Asks the server. With a `body`, it is a command. A refusal is thrown, in the server's words. */
async function request(path, query = {}, body = undefined) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  const response = await fetch(`${path}?${new URLSearchParams(given)}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${TOKEN}` },
    body: body && JSON.stringify(body),
  }).catch(() => Promise.reject(new Error("townsim cannot be reached.")));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** The status of all the server's runs, as it last told it. */
class Connection {
  changed = new Signal();
  isOpen = false;

  /** Resolves at the first status. */
  open() {
    return new Promise((resolve) => {
      const socket = new WebSocket(`ws://${location.host}/events?token=${TOKEN}`);
      socket.onmessage = ({ data }) => {
        Object.assign(this, JSON.parse(data), { isOpen: true });
        this.changed.emit();
        resolve(this);
      };
      socket.onclose = () => {
        this.isOpen = false;
        this.changed.emit();
        resolve(sleep(RECONNECT_MS).then(() => this.open()));
      };
    });
  }
}

/** Puts a range of ticks into a track. A value that only goes on from a known tick is not repeated. */
function spliceTrack(track, piece, [start, end], followsOn) {
  const after = (tick) => 2 * (lastUpTo(track.length / 2, (i) => track[2 * i], tick) + 1);
  const [from, to] = [after(start - 1), after(end)],
    isSame = (a, b) =>
      a === b || (typeof a === "object" && JSON.stringify(a) === JSON.stringify(b));
  if (piece[0] === start && from < to && isSame(piece[1], track[from + 1]))
    piece[1] = track[from + 1]; // the map keeps its drawings by a layout's identity
  const skips = followsOn && from > 0 && piece[0] === start && isSame(piece[1], track[from - 1]);
  track.splice(from, to - from, ...piece.slice(skips ? 2 : 0));
}

/** Merges nested objects. `leaf` gives each value that is no object, from the old and the new. */
function merge(target, source, leaf) {
  for (const [name, value] of Object.entries(source))
    target[name] =
      value !== null && typeof value === "object" && !Array.isArray(value)
        ? merge(target[name] ?? Object.create(null), value, leaf)
        : leaf(target[name], value);
  return target;
}

/** A `Journal` that asks the server for a tick's turns. */
class ServedJournal extends Journal {
  constructor(view) {
    super({ turns: { slots: [], names: [...OUTSIDERS], authors: [], end: Infinity }, span: [0] });
    Object.assign(this, { view, slotNumbers: new Map(), nameNumbers: new Map() });
    OUTSIDERS.forEach((name, i) => this.nameNumbers.set(name, i));
  }

  tick(tick, agent = null) {
    const key = JSON.stringify([tick, agent]),
      known = this.open.get(JSON.stringify([tick, null])) ?? this.open.get(key);
    if (known) return known;
    const turns = this.view.get("turns", { tick, agent }).then((part) => this.adopt(part));
    turns.catch(() => this.open.delete(key));
    this.open.set(key, turns);
    if (this.open.size > 4 * KEPT_PARTS) this.open.delete(this.open.keys().next().value);
    return turns;
  }

  async entry(entry) {
    const place = await this.view.get("entry", { entry });
    return (place && (await this.tick(...place)).entries.find((x) => x.number === entry)) ?? null;
  }

  /** An edit can add to the last tick. */
  forget(since) {
    for (const key of this.open.keys()) if (JSON.parse(key)[0] >= since) this.open.delete(key);
  }

  /** Each answer numbers its slots from 0, and the page needs one number for each. */
  adopt(part) {
    const numbered = (numbers, list, key, value) => {
      if (!numbers.has(key)) numbers.set(key, list.push(value) - 1);
      return numbers.get(key);
    };
    const slots = part.slots.map((slot, i) =>
      numbered(this.slotNumbers, this.slots, part.slotKeys[i], slot),
    );
    for (const [entry, name] of Object.entries(part.authors))
      this.authors[entry] = numbered(this.nameNumbers, this.names, name, name);
    for (const entry of part.entries) {
      entry.read = entry.read.map((slot) => slots[slot]);
      for (const change of entry.changes) change[0] = slots[change[0]];
    }
    return part;
  }
}

/** The view of one served run. It follows the newest tick until it is moved to an earlier one. */
class LiveView extends View {
  /** After the server has told its status, and after `run` has new totals. */
  told = new Signal();
  totalled = new Signal();
  loaded = new Set();
  refreshing = new Set();
  isFollowing = true;
  /** Whom an intervention reached takes all of a run's reads, so it waits until it is in sight. */
  wantsReach = false;
  /** Why the run's data could not be loaded. */
  trouble = "";
  /** Why the latest command of a button failed. */
  refusal = "";

  constructor(connection, number) {
    super({ agents: [], kind: "simulation", lastTick: 0, span: [0, 0], traits: {}, story: {} });
    Object.assign(this, { connection, number, wanted: 0 });
    this.hasControl = connection.hasControl;
    this.journal = this.hasControl ? new ServedJournal(this) : null;
  }

  get status() {
    return this.connection.runs[this.number];
  }

  /** Whether the page can move the run on and change it. */
  get isOpen() {
    return this.hasControl && this.connection.isOpen && this.status.state !== "recorded";
  }

  get isRunning() {
    return this.isOpen && this.status.state === "playing";
  }

  get(name, query) {
    return request(`/runs/${this.number}/${name}`, query);
  }

  command(name, body = {}) {
    return request(`/runs/${this.number}/${name}`, {}, body);
  }

  /** Sends commands for a button, which has no place of its own for a refusal. */
  async attempt(send) {
    this.refusal = await send().then(
      () => "",
      (error) => error.message,
    );
    this.told.emit();
  }

  /** Loads what the page is first drawn from. */
  async open(tick) {
    this.aim(tick);
    await this.loadTotals();
    await this.settle();
    if (this.trouble) throw new Error(this.trouble);
    this.agent = this.run.agents[0] ?? "world";
    return this;
  }

  listen() {
    this.connection.changed.add(() => this.hear());
    this.hear();
  }

  hear() {
    this.told.emit();
    this.noteActivity();
    if (!this.connection.isOpen || document.hidden) return;
    this.settle();
    this.refreshAll();
  }

  restore(first) {
    const [tick, agent] = [address.get("tick"), address.get("agent")];
    const isKnown = [...this.run.agents, ...OUTSIDERS].includes(agent);
    this.show(tick === null ? null : Number(tick) || 0, isKnown ? agent : first.agent);
  }

  /** An address without a tick follows the run. */
  go({ tick, agent }, { step = true } = {}) {
    const stays = tick === undefined && !this.isFollowing;
    this.show(stays ? this.wanted : tick < this.run.lastTick ? tick : null, agent ?? this.agent);
    address.set({ tick: this.isFollowing ? null : this.wanted, agent: this.agent }, { step });
    if (step && agent !== undefined) this.named.emit();
  }

  /** The clock may be ahead of what a node shows. */
  hold(node) {
    const tick = Number(node.closest("[data-tick]")?.dataset.tick ?? this.tick);
    this.show(tick, this.agent);
    address.set({ tick }, { step: false });
  }

  aim(tick) {
    this.isFollowing = tick === null;
    this.wanted = Math.max(0, Math.round(tick));
  }

  show(tick, agent) {
    this.aim(tick);
    super.show(this.tick, agent);
    this.told.emit();
    this.settle();
  }

  /** Loads and shows the tick that is wanted. If that changes meanwhile, those between are skipped. */
  async settle() {
    if (this.isSettling) return;
    this.isSettling = true;
    try {
      for (;;) {
        const { run, status } = this,
          isStale = this.revision !== status.revision,
          tick = this.isFollowing ? status.tick : Math.min(this.wanted, status.tick),
          isMissing = () => !this.loaded.has(tick) || (tick > 0 && !this.loaded.has(tick - 1));
        if (!isStale && tick === this.tick) break;
        const isEdited = isStale && tick === this.tick && tick >= run.lastTick;
        if (isStale) {
          this.loaded.delete(run.lastTick);
          this.journal?.forget(run.lastTick);
        }
        const grows = isStale || isMissing();
        if (isMissing()) await this.load(tick, status.tick);
        Object.assign(run, { lastTick: status.tick, span: [0, status.tick] });
        this.revision = status.revision;
        if (grows) this.grown.emit();
        super.show(tick, this.agent);
        if (isEdited) this.ticked.emit(tick);
        this.noteActivity();
      }
      this.complain("");
    } catch (error) {
      this.complain(error.message);
      if (error instanceof TypeError) throw error;
    } finally {
      this.isSettling = false;
    }
  }

  complain(trouble) {
    if (trouble === this.trouble) return;
    this.trouble = trouble;
    this.told.emit();
  }

  /** Loads a tick, the one before it, and some of their neighbours. */
  async load(tick, lastTick) {
    const { run, loaded } = this,
      agents = Math.max(10, run.agents.length || run.ending?.agents || 0),
      reach = Math.ceil(LOADED_TOGETHER / agents / 2);
    let [start, end] = [Math.max(0, tick - 1), tick];
    while (start > Math.max(0, tick - reach) && !loaded.has(start - 1)) start--;
    while (end < Math.min(lastTick, tick + reach) && !loaded.has(end + 1)) end++;
    const asked = { start, end, tick: Math.max(0, tick - 1) };
    const { tracks, map, story, shape, range, ...rest } = await this.get("ticks", asked);
    if (range[1] < tick) throw new Error(`The run file has no tick ${tick} any more.`);
    if (`${shape}` !== this.shape || loaded.size * agents > MOST_KEPT) {
      loaded.clear();
      Object.assign(run, { traits: Object.create(null), map: null, story: {} });
    }
    this.shape = `${shape}`;
    merge(run, tracks, (track = [], piece) => {
      spliceTrack(track, piece, range, loaded.has(range[0] - 1));
      return track;
    });
    merge(run, { map }, (_, value) => value);
    Object.assign(run, rest);
    Object.assign(run.story, story);
    for (let each = range[0]; each <= end; each++) loaded.add(each);
  }

  async loadTotals() {
    const revisions = this.revisions;
    Object.assign(this.run, await this.get("totals"));
    this.totalsRevisions = revisions;
  }

  /** A fork's totals compare it with its parent, so they change with either. */
  get revisions() {
    const { revision, parent } = this.status;
    return `${revision} ${this.connection.runs[parent]?.revision}`;
  }

  async loadReach() {
    const { revision, tick } = this.status;
    const spreads = await this.get("reach");
    for (const spread of Object.values(spreads)) spread.asOf = tick;
    this.run.spreads = spreads;
    this.reachRevision = revision;
  }

  /** Loads for as long as `isStale`. That takes longer as the run grows, and is then done less often. */
  async refresh(name, isStale, load) {
    if (this.refreshing.has(name) || this.isBeside) return;
    this.refreshing.add(name);
    try {
      while (isStale() && !this.isClosed && !document.hidden) {
        const began = performance.now();
        await load();
        this.totalled.emit();
        this.refreshAll();
        await this.rest(TOTALS_MS, began);
      }
    } catch (error) {
      this.complain(error.message);
    } finally {
      this.refreshing.delete(name);
    }
  }

  /** A note that stands for an intervention's reach, and has it loaded once the note is seen. */
  reachToCome() {
    const note = el("p.note", "Finding whom it reached…");
    const sight = new IntersectionObserver((changes) => {
      if (!changes.at(-1).isIntersecting) return;
      this.wantsReach = true;
      this.refreshAll();
    });
    sight.observe(note);
    Signal.removals?.push(() => sight.disconnect());
    return note;
  }

  refreshAll() {
    this.wantsReach ||= this.status.console?.length > 0;
    const hasEdits = () => this.wantsReach && this.run.interventions.some(({ isLast }) => !isLast);
    const isReachStale = () => hasEdits() && this.reachRevision !== this.status.revision;
    this.refresh(
      "totals",
      () => this.totalsRevisions !== this.revisions,
      () => this.loadTotals(),
    );
    this.refresh("reach", isReachStale, () => this.loadReach());
  }

  /** While the run goes on, waits four times as long as the work took that `began` then. */
  async rest(leastMs, began) {
    const until = performance.now() + Math.max(leastMs, 4 * (performance.now() - began));
    do await sleep(leastMs / 5);
    while (this.status.state === "playing" && performance.now() < until);
  }

  noteActivity() {
    const { tick, inTick, thinking, speech } = this.status,
      isSeen = inTick && this.tick === tick && (thinking.length > 0 || speech.length > 0);
    const activity = isSeen ? { tick: tick + 1, thinking, speech } : null;
    if (JSON.stringify(activity) === JSON.stringify(this.activity)) return;
    this.activity = activity;
    this.acted.emit();
  }
}
