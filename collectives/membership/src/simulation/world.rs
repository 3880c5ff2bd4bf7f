//! The processes of a run, and the order in which things happen to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::judge::Judge;
use super::network::{Network, Packet};
use super::program::{Program, Stage};
use super::schedule::{HEARTBEAT_TIMEOUT, Mishap, Schedule, Victim, When};
use crate::notice::{Body, News};
use crate::{DialError, Event, GroupId, Machine, Member, NodeId, Notice, Time, View, neighbours};

/// How soon a dial that gets no answer tries again.
const REDIAL: Duration = Duration::from_millis(100);

pub struct Process {
    pub machine: Machine,
    pub program: Program,
    /// The machine's clock starts here.
    started: Time,
    timer: Time,
    pub is_dead: bool,
    /// How many pauses it is in.
    pub pauses: usize,
}

impl Process {
    pub fn is_running(&self) -> bool {
        !self.is_dead && self.pauses == 0
    }
}

enum Occurrence {
    /// The next mishap, unless that is no longer the one with this index.
    Mishap(usize),
    Arrival {
        from: usize,
        to: usize,
    },
    Dial {
        from: usize,
        to: usize,
    },
    Timer(usize),
    Turn(usize),
    Resume(usize),
    Unstall(usize),
    Heal {
        from: usize,
        to: usize,
    },
}

pub struct World {
    pub schedule: Schedule,
    pub now: Time,
    pub rng: fastrand::Rng,
    pub processes: Vec<Process>,
    pub network: Network,
    pub judge: Judge,
    /// The calls that each process has entered in each group.
    pub calls: BTreeMap<(GroupId, usize), u64>,
    agenda: BTreeMap<(Time, u64), Occurrence>,
    planned: u64,
    next_mishap: usize,
    /// The notices of elections that must still arrive before it strikes.
    countdown: Option<usize>,
    latest_to_hear: usize,
    /// When the last mishap so far has begun or will end.
    pub calm_from: Time,
}

pub fn member(index: usize) -> Member {
    Member::new(NodeId::founder(index))
}

pub fn index(node: NodeId) -> usize {
    node.rank_in_job()
}

impl World {
    /// Runs until the job has settled.
    ///
    /// # Panics
    /// If a promise is broken.
    pub fn run(schedule: &Schedule) -> Self {
        let mut world = Self {
            schedule: schedule.clone(),
            now: Time::ZERO,
            rng: fastrand::Rng::with_seed(schedule.seed),
            processes: Vec::new(),
            network: Network::default(),
            judge: Judge::default(),
            calls: BTreeMap::new(),
            agenda: BTreeMap::new(),
            planned: 0,
            next_mishap: 0,
            countdown: None,
            latest_to_hear: 0,
            calm_from: Time::ZERO,
        };
        world.form();
        let mut next_look = Time::ZERO;
        while let Some(((now, _), occurrence)) = world.agenda.pop_first() {
            world.now = now;
            world.happen(occurrence);
            if now >= next_look && world.next_mishap == schedule.mishaps.len() {
                next_look = now + Duration::from_millis(250);
                if world.has_settled() {
                    break;
                }
            }
        }
        world.check_ending();
        world
    }

    fn form(&mut self) {
        let view = View::of_job((0..self.schedule.size).map(member).collect());
        for _ in 0..view.size() {
            self.spawn();
        }
        for rank in 0..view.size() {
            let membership = self.drive(rank, |machine| machine.enter(view.clone()));
            self.processes[rank].program.join(membership);
            self.drive(rank, |machine| {
                machine.open(view.id);
                neighbours(rank, view.size()).into_iter().for_each(|it| machine.watch(view.id, it));
            });
        }
        // By then the links are made.
        self.now = Duration::from_millis(200);
        self.plan_mishap();
    }

    pub fn spawn(&mut self) {
        let index = self.processes.len();
        self.processes.push(Process {
            machine: Machine::new(member(index), HEARTBEAT_TIMEOUT),
            program: Program::default(),
            started: self.now,
            timer: Time::MAX,
            is_dead: false,
            pauses: 0,
        });
        self.plan(Duration::ZERO, Occurrence::Turn(index));
    }

    pub fn kill(&mut self, process: usize) {
        self.processes[process].is_dead = true;
        for peer in self.network.peers_of(process) {
            self.network.close(process, peer);
            self.transmit(process, peer);
        }
    }

    /// Gives a machine an input, and carries out its events.
    pub fn drive<T>(&mut self, at: usize, input: impl FnOnce(&mut Machine) -> T) -> T {
        let process = &mut self.processes[at];
        process.machine.set_time(self.now - process.started);
        let result = input(&mut process.machine);
        while let Some(event) = self.processes[at].machine.next_event() {
            match event {
                Event::Dial(peer) => {
                    let delay = self.delay();
                    self.plan(delay, Occurrence::Dial { from: at, to: index(peer.id) });
                }
                Event::Send(peer, notice) => {
                    self.network.send(at, index(peer), Packet::Notice(notice));
                    self.transmit(at, index(peer));
                }
                Event::Close(peer) => {
                    self.network.close(at, index(peer));
                    self.transmit(at, index(peer));
                }
                event => self.tell_program(at, event),
            }
        }
        let process = &mut self.processes[at];
        let due = process.started + process.machine.next_timer();
        if due < process.timer {
            process.timer = due;
            self.plan(due.saturating_sub(self.now), Occurrence::Timer(at));
        }
        result
    }

    fn plan(&mut self, after: Duration, occurrence: Occurrence) {
        self.planned += 1;
        self.agenda.insert((self.now + after, self.planned), occurrence);
    }

    fn delay(&mut self) -> Duration {
        let longest = if self.rng.u8(..16) == 0 { 30_000 } else { 500 };
        Duration::from_micros(self.rng.u64(..longest))
    }

    fn transmit(&mut self, from: usize, to: usize) {
        let delay = self.delay();
        self.plan(delay, Occurrence::Arrival { from, to });
    }

    fn transmit_all(&mut self, from: usize, to: usize) {
        for _ in 0..self.network.in_transit(from, to) {
            self.transmit(from, to);
        }
    }

    fn happen(&mut self, occurrence: Occurrence) {
        match occurrence {
            Occurrence::Mishap(index) if index == self.next_mishap => self.strike(),
            Occurrence::Mishap(_) => {}
            Occurrence::Arrival { from, to } => self.arrive(from, to),
            Occurrence::Dial { from, to } => self.dial(from, to),
            Occurrence::Timer(at) => self.fire_timers(at),
            Occurrence::Turn(at) if self.processes[at].is_dead => {}
            Occurrence::Turn(at) => {
                let pace = Duration::from_millis(self.rng.u64(1..200));
                if self.processes[at].is_running() {
                    self.take_turn(at, pace);
                }
                self.plan(pace, Occurrence::Turn(at));
            }
            Occurrence::Resume(at) => {
                self.processes[at].pauses -= 1;
                for peer in self.network.peers_of(at) {
                    self.transmit_all(peer, at);
                }
                self.fire_timers(at);
            }
            Occurrence::Unstall(at) => self.processes[at].program.stalls -= 1,
            Occurrence::Heal { from, to } => {
                self.network.heal(from, to);
                self.transmit_all(from, to);
            }
        }
    }

    fn fire_timers(&mut self, at: usize) {
        let process = &mut self.processes[at];
        if process.is_running() && process.timer <= self.now {
            process.timer = Time::MAX;
            self.drive(at, Machine::fire_timers);
        }
    }

    fn arrive(&mut self, from: usize, to: usize) {
        if !self.processes[to].is_running() {
            return;
        }
        let peer = member(from).id;
        match self.network.receive(from, to) {
            None => {}
            Some(Packet::Welcome) => self.drive(to, |machine| machine.linked(peer)),
            Some(Packet::End) => {
                self.network.close(to, from);
                self.drive(to, |machine| machine.unlinked(peer));
            }
            Some(Packet::Notice(notice)) => {
                let is_of_election = is_of_election(&notice);
                self.drive(to, |machine| machine.receive(peer, notice));
                if is_of_election {
                    self.count_down(to);
                }
            }
        }
    }

    fn dial(&mut self, from: usize, to: usize) {
        if self.processes[from].is_dead || self.network.has_end(from, to) {
            return;
        }
        let peer = member(to).id;
        let is_cut = self.network.is_cut(from, to) || self.network.is_cut(to, from);
        if self.processes[from].is_running() {
            if is_cut && self.rng.u8(..4) == 0 {
                return self.drive(from, |it| it.dial_failed(peer, DialError::Unreachable));
            }
            if !is_cut && self.processes[to].is_dead {
                return self.drive(from, |it| it.dial_failed(peer, DialError::Refused));
            }
            if !is_cut && self.processes[to].is_running() && !self.network.has_end(to, from) {
                self.network.connect(from, to);
                self.transmit(to, from);
                return self.drive(to, |machine| machine.linked(member(from).id));
            }
        }
        self.plan(REDIAL, Occurrence::Dial { from, to });
    }

    /// The members of each group in which a process still makes calls.
    pub fn living_groups(&self) -> Vec<Vec<usize>> {
        let is_calling = |it: &&Process| it.is_running() && it.program.stage != Stage::Out;
        let views = self.processes.iter().filter(is_calling).filter_map(|it| it.program.view());
        let indices = |view: &View| view.members.iter().map(|member| index(member.id)).collect();
        Vec::from_iter(BTreeSet::from_iter(views.map(indices)))
    }
}

/// Mishaps.
impl World {
    fn plan_mishap(&mut self) {
        let Some(&(when, _)) = self.schedule.mishaps.get(self.next_mishap) else { return };
        let latest = match when {
            When::After(delay) => delay,
            When::InElection(notices) => {
                self.countdown = Some(notices);
                2 * HEARTBEAT_TIMEOUT
            }
        };
        self.plan(latest, Occurrence::Mishap(self.next_mishap));
    }

    fn count_down(&mut self, hearer: usize) {
        self.latest_to_hear = hearer;
        match &mut self.countdown {
            Some(0) => self.strike(),
            Some(notices) => *notices -= 1,
            None => {}
        }
    }

    fn strike(&mut self) {
        let (_, mishap) = self.schedule.mishaps[self.next_mishap];
        self.next_mishap += 1;
        self.countdown = None;
        self.calm_from = self.calm_from.max(self.now);
        match mishap {
            Mishap::Kill(victim) => {
                let at = self.pick(victim);
                self.kill(at);
            }
            Mishap::Pause(victim, lasts) => {
                let at = self.pick(victim);
                self.processes[at].pauses += 1;
                self.plan_end(lasts, Occurrence::Resume(at));
            }
            Mishap::Stall(victim, lasts) => {
                let at = self.pick(victim);
                self.processes[at].program.stalls += 1;
                self.plan_end(lasts, Occurrence::Unstall(at));
            }
            Mishap::Cut { from, to, lasts } => {
                let [from, to] = [from, to].map(|victim| self.pick(victim));
                self.cut(from, to, lasts);
            }
            Mishap::Split { first, count, is_two_way, lasts } => {
                let size = self.processes.len();
                let mut order = Vec::from_iter(0..size);
                order.rotate_left(first % size);
                let (inside, outside) = order.split_at(count % size);
                for &from in inside {
                    for &to in outside {
                        self.cut(from, to, lasts);
                        if is_two_way {
                            self.cut(to, from, lasts);
                        }
                    }
                }
            }
            Mishap::Reset(one, other) => {
                let [one, other] = [one, other].map(|victim| self.pick(victim));
                self.network.reset(one, other);
                self.transmit_all(one, other);
                self.transmit_all(other, one);
            }
            Mishap::Join => self.spawn(),
        }
        self.plan_mishap();
    }

    /// Chooses a victim, which is no longer healthy.
    fn pick(&mut self, victim: Victim) -> usize {
        let at = match victim {
            Victim::Any(index) => index % self.processes.len(),
            Victim::First => self.processes.iter().position(Process::is_running).unwrap_or(0),
            Victim::Latest => self.latest_to_hear,
        };
        self.judge.troubled.insert(at);
        at
    }

    fn cut(&mut self, from: usize, to: usize, lasts: Option<Duration>) {
        self.judge.troubled.extend([from, to]);
        self.network.cut(from, to);
        self.plan_end(lasts, Occurrence::Heal { from, to });
    }

    fn plan_end(&mut self, lasts: Option<Duration>, end: Occurrence) {
        if let Some(lasts) = lasts {
            self.calm_from = self.calm_from.max(self.now + lasts);
            self.plan(lasts, end);
        }
    }
}

fn is_of_election(Notice(body): &Notice) -> bool {
    use News::{Decided, Prepare, Promise, Propose, Vote};
    matches!(body, Body::About(_, Prepare(_) | Promise(..) | Propose(_) | Vote(_) | Decided(_)))
}
