//! One process's groups, and the inputs that drive them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rondel_status::{Status, status};

use crate::Time;
use crate::admission::Admission;
use crate::event::{Event, Membership};
use crate::fault::Departure;
use crate::group::{Group, Outcome};
use crate::notice::{Body, News, Notice, Proposal};
use crate::peers::{DialError, Peers};
use crate::view::{GroupId, MAX_RANKS, Member, NodeId, View};

/// How many groups that are over, and how many notices about groups to come, are remembered.
const REMEMBERED: usize = 256;

/// One process's side of the protocol.
///
/// The driver calls [`set_time`](Self::set_time) before each input, and drains
/// [`next_event`](Self::next_event) after it. It calls [`fire_timers`](Self::fire_timers) by
/// [`next_timer`](Self::next_timer), once it has passed on all notices that have come.
///
/// A link is two-way, keeps its order, and loses notices only by ending. There is at most one to
/// each peer. Inputs about a group that is over do nothing.
#[derive(Debug)]
pub struct Machine {
    peers: Peers,
    groups: BTreeMap<GroupId, Group>,
    admission: Admission,
    /// The last word on each group that is over, for peers that are behind.
    ended: VecDeque<(GroupId, News)>,
    /// What peers that are ahead have said about groups that this process has not entered.
    early: VecDeque<(GroupId, NodeId, News)>,
}

/// What the process does.
impl Machine {
    /// A peer is silent once it has sent nothing for `heartbeat_timeout`. All machines of a job need
    /// the same.
    pub fn new(me: Member, heartbeat_timeout: Duration) -> Self {
        Self {
            peers: Peers::new(me, heartbeat_timeout),
            groups: BTreeMap::new(),
            admission: Admission::default(),
            ended: VecDeque::new(),
            early: VecDeque::new(),
        }
    }

    /// This process.
    pub fn me(&self) -> Member {
        self.peers.me
    }

    /// Changes where this process can be reached. Its peers learn that when it regroups.
    pub fn set_me(&mut self, me: Member) {
        self.peers.me = me;
    }

    /// Enters a group whose members have agreed on it by other means. The driver then links to the
    /// [neighbours](crate::neighbours). It fails at once if a member is known to have gone.
    ///
    /// # Panics
    /// If this process is not a member.
    pub fn enter(&mut self, view: View) -> Membership {
        let rank = view.rank_of(self.me().id).expect("this process is a member");
        let group = Group::new(view, rank, None, &mut self.peers);
        let membership = group.membership();
        self.add(group);
        self.review();
        membership
    }

    /// Leaves a group for good. That fails no call for which this rank has done its part.
    pub fn leave(&mut self, group: GroupId) {
        if let Some(group) = self.groups.remove(&group) {
            self.end(&group, group.farewell());
            self.tidy();
        }
    }

    /// Tells every peer that this process leaves the job.
    pub fn say_goodbye(&mut self) {
        for node in self.peers.linked_nodes() {
            self.peers.tell(node, Body::Goodbye);
        }
    }

    /// Fails a group on every rank. Only its first failure counts.
    pub fn abort(&mut self, group: GroupId, cause: Status) {
        self.update(group, |group, peers| group.fail(cause, peers));
    }

    /// Says that a call has waited for `awaited` until its deadline. The group fails once the cause
    /// is found.
    pub fn timed_out(&mut self, group: GroupId, awaited: usize, timeout: Duration) {
        self.update(group, |group, peers| group.timed_out(awaited, timeout, peers));
    }

    /// Says that a call has found its data link to `rank` closed. The group fails once the cause is
    /// found, or else with `otherwise`.
    pub fn link_broke(&mut self, group: GroupId, rank: usize, otherwise: Status) {
        self.update(group, |group, peers| group.link_broke(rank, otherwise, peers));
    }

    /// Says that `rank` has refused a link of the group, as it does once it has left.
    pub fn link_refused(&mut self, group: GroupId, rank: usize) {
        self.update(group, |group, peers| group.link_refused(rank, peers));
    }

    /// Keeps a link to a member, so that its death or silence will be known.
    pub fn watch(&mut self, group: GroupId, rank: usize) {
        self.update(group, |group, peers| group.watch(rank, peers));
    }

    /// Fails the group, and agrees with the other members on its successor. Those that have not
    /// regrouped after `patience` are left out. It ends in [`Event::Regrouped`].
    pub fn regroup(&mut self, group: GroupId, patience: Duration) {
        let applicants = self.applicants(group).to_vec();
        self.update(group, |group, peers| group.regroup(patience, applicants, peers));
    }

    /// Lets newcomers apply to this process, for a group and its successors.
    pub fn open(&mut self, group: GroupId) {
        self.update(group, |group, _| group.is_open = true);
    }

    /// The group that is open, if one is.
    pub fn open_group(&self) -> Option<&View> {
        self.groups.values().find(|group| group.is_open).map(|group| &group.view)
    }

    /// The newcomers that have applied to this process, and wait for a group to regroup.
    pub fn applicants(&self, group: GroupId) -> &[Member] {
        let is_open = self.groups.get(&group).is_some_and(|group| group.is_open);
        if is_open { self.admission.applicants() } else { &[] }
    }

    /// Asks a member of an open group to have this process admitted. It ends in [`Event::Admitted`] or
    /// [`Event::Dismissed`].
    pub fn apply(&mut self, sponsor: Member) {
        self.admission.apply(sponsor, &mut self.peers);
    }

    /// How a member has gone, once all that it said before has been acted on.
    pub fn departure(&self, group: GroupId, rank: usize) -> Option<Departure> {
        self.groups.get(&group)?.departure(rank, &self.peers)
    }

    /// Whether a process has left the job or is dead.
    pub fn is_gone(&self, node: NodeId) -> bool {
        matches!(self.peers.departure(node), Some(Departure::Left | Departure::Lost))
    }

    /// Whether this process has been in the group, which is now over. Only recent ones are known.
    pub fn has_ended(&self, group: GroupId) -> bool {
        self.ended.iter().any(|(id, _)| *id == group)
    }
}

/// What the clock and the network do.
impl Machine {
    /// Moves the clock, which starts at zero.
    pub fn set_time(&mut self, now: Time) {
        self.peers.now = now;
    }

    /// The next thing that the driver must do or know.
    pub fn next_event(&mut self) -> Option<Event> {
        self.peers.events.pop_front()
    }

    /// When [`fire_timers`](Self::fire_timers) is due. Any input may bring that forward.
    pub fn next_timer(&self) -> Time {
        self.groups.values().filter_map(Group::next_timer).fold(self.peers.next_timer(), Time::min)
    }

    /// Does all that is due by now.
    pub fn fire_timers(&mut self) {
        let mut departures = self.peers.take_lost();
        if let Some(silent) = self.peers.tick() {
            departures.extend(silent);
            for group in self.groups.values() {
                group.watch_awaited(&mut self.peers);
            }
        }
        for group in self.groups.values_mut() {
            for &(node, departure) in &departures {
                group.fail_without(node, departure, &mut self.peers);
            }
            group.fire_timers(&mut self.peers);
        }
        self.review();
    }

    /// Says that either end has made a link to a peer.
    pub fn linked(&mut self, node: NodeId) {
        if self.peers.linked(node) {
            for group in self.groups.values() {
                group.brief(node, &mut self.peers);
            }
            self.admission.brief(node, &mut self.peers);
        }
    }

    /// Says that the link to a peer has ended, after all notices that came on it.
    pub fn unlinked(&mut self, node: NodeId) {
        let address = self.members().find(|member| member.id == node).copied();
        self.peers.unlinked(node, address);
    }

    /// Says that an [`Event::Dial`] has made no link.
    pub fn dial_failed(&mut self, node: NodeId, error: DialError) {
        self.peers.dial_failed(node, error);
        self.note_departure(node);
        self.review();
    }

    /// Acts on a peer's notice.
    pub fn receive(&mut self, from: NodeId, Notice(body): Notice) {
        if !self.peers.heard(from) {
            return;
        }
        match body {
            Body::Heartbeat => return,
            Body::Goodbye => {
                self.peers.left(from);
                self.note_departure(from);
            }
            Body::Apply(applicant) => match self.open_group() {
                Some(view) if view.rank_of(from).is_some() => {}
                Some(_) if applicant.id == from => self.admission.add(applicant),
                _ => self.peers.tell(from, Body::Dismiss),
            },
            Body::Dismiss => self.admission.dismissed_by(from, &mut self.peers),
            Body::About(group, news) => self.deliver(group, from, news),
        }
        self.review();
    }
}

impl Machine {
    fn update(&mut self, group: GroupId, change: impl FnOnce(&mut Group, &mut Peers)) {
        if let Some(group) = self.groups.get_mut(&group) {
            change(group, &mut self.peers);
            self.review();
        }
    }

    fn deliver(&mut self, id: GroupId, from: NodeId, news: News) {
        if let Some(group) = self.groups.get_mut(&id) {
            let is_decision = matches!(news, News::Decided(_));
            // A decision may come from a newcomer.
            if let Some(rank) = group.view.rank_of(from).or(is_decision.then_some(0)) {
                group.receive(rank, news, &mut self.peers);
            }
        } else if let Some((_, last_word)) = self.ended.iter().find(|(ended, _)| *ended == id) {
            if !matches!(news, News::Leave { .. } | News::Decided(_)) {
                self.peers.tell(from, Body::About(id, last_word.clone()));
            }
        } else if let News::Decided(decision) = news {
            self.admit(id, decision);
        } else {
            remember(&mut self.early, (id, from, news));
        }
    }

    fn note_departure(&mut self, node: NodeId) {
        for group in self.groups.values().filter(|group| group.view.rank_of(node).is_some()) {
            self.peers.events.push_back(Event::Changed(group.view.id));
        }
    }

    /// Takes the steps that any change may make due.
    fn review(&mut self) {
        self.admission.review(&mut self.peers);
        loop {
            let concluded = self.groups.iter_mut().find_map(|(&id, group)| {
                group.review_inquiry(&mut self.peers);
                Some((id, group.review_election(&mut self.peers)?))
            });
            let Some((id, outcome)) = concluded else { return };
            let group = self.groups.remove(&id).expect("it was just found");
            self.conclude(group, outcome);
            self.tidy();
        }
    }

    fn conclude(&mut self, mut group: Group, outcome: Outcome) {
        let id = group.view.id;
        let decision = match outcome {
            Outcome::Decided(decision) => decision,
            Outcome::GaveUp(cause) => {
                self.end(&group, group.farewell());
                return self.peers.events.push_back(Event::Regrouped(id, Err(cause)));
            }
        };
        // Its abort comes first, unless that was lost with a link.
        group.fail(status!(Aborted, "the other ranks have regrouped"), &mut self.peers);
        self.end(&group, News::Decided(decision.clone()));
        let size = decision.view.size();
        match self.successor(id, decision) {
            Some(mut successor) => {
                successor.is_open = group.is_open;
                self.peers.events.push_back(Event::Regrouped(id, Ok(successor.membership())));
                self.admission.admitted_to(&successor.view);
                self.add(successor);
            }
            None => {
                let cause = status!(
                    Aborted,
                    "{} was left out, since it was silent, late or cut off from another rank: a \
                     group of {size} has gone on without it",
                    group.own_name()
                );
                self.peers.events.push_back(Event::Regrouped(id, Err(cause)));
            }
        }
    }

    /// Acts on the decision of a group that this process was never in.
    fn admit(&mut self, replaced: GroupId, decision: Proposal) {
        let id = decision.view.id;
        let is_member = decision.view.rank_of(self.me().id).is_some();
        if !is_member || self.groups.contains_key(&id) || self.has_ended(id) {
            return;
        }
        if self.admission.withdraw()
            && let Some(group) = self.successor(replaced, decision)
        {
            self.peers.events.push_back(Event::Admitted(group.membership()));
            self.add(group);
        }
    }

    /// The group that a decision forms, if this process is in it.
    fn successor(&mut self, replaced: GroupId, decision: Proposal) -> Option<Group> {
        let view = decision.view.clone();
        let rank = view.rank_of(self.me().id).filter(|_| view.size() <= MAX_RANKS)?;
        Some(Group::new(view, rank, Some((replaced, decision)), &mut self.peers))
    }

    fn add(&mut self, group: Group) {
        let id = group.view.id;
        self.groups.insert(id, group);
        let (due, later): (VecDeque<_>, _) = self.early.drain(..).partition(|(it, ..)| *it == id);
        self.early = later;
        for (_, from, news) in due {
            self.deliver(id, from, news);
        }
        self.groups.get_mut(&id).expect("it was just added").check_members(&mut self.peers);
    }

    fn end(&mut self, group: &Group, last_word: News) {
        group.end(&last_word, &mut self.peers);
        remember(&mut self.ended, (group.view.id, last_word));
    }

    /// Lets go of the processes that mattered only to a group that is over.
    fn tidy(&mut self) {
        if self.open_group().is_none() {
            self.admission.dismiss_all(&mut self.peers);
        }
        let matter = BTreeSet::from_iter(self.members().map(|member| member.id));
        self.peers.retain(|node| matter.contains(&node));
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        let in_groups = self.groups.values().flat_map(|group| group.view.members.iter());
        in_groups.chain(self.admission.members())
    }
}

fn remember<T>(queue: &mut VecDeque<T>, newest: T) {
    if queue.len() == REMEMBERED {
        queue.pop_front();
    }
    queue.push_back(newest);
}
