//! The model: what each operation must come to. It shares no code with the product.
//!
//! A crash, a stop and a restart change nothing here, which is promise 5.

use std::collections::{BTreeMap, BTreeSet};

use super::operation::*;

#[derive(Default)]
pub struct Model {
    pub sessions: [Session; PAIR],
    pub passes: Vec<Pass>,
    /// What each connection, datagram or write has brought to a target.
    pub arrived: BTreeMap<Target, Vec<String>>,
}

#[derive(Default)]
pub struct Session {
    pub commits: Vec<Commit>,
    /// The held connection: its target, its place among the arrivals there, and its grant.
    pub connection: Option<(Target, usize, usize)>,
    pub file: Option<Target>,
    /// The grants that the held datagram socket's destinations were paid with.
    flows: BTreeMap<Target, usize>,
    mandate: Mandate,
    /// Oldest first, and never removed.
    grants: Vec<Grant>,
    epoch: u32,
    /// Until it is reinstated, the session gets no pass of these rules unasked, or of any rule.
    revoked_rules: BTreeSet<Scope>,
    is_distrusted: bool,
}

pub struct Pass {
    pub session: usize,
    pub terms: Terms,
    mandate: Mandate,
    epoch: u32,
    is_revoked: bool,
    is_expired: bool,
    is_admitted: bool,
}

#[derive(Debug)]
pub struct Grant {
    pass: Option<usize>,
    scope: Scope,
    /// The scope of the rule whose budget it draws on.
    rule: Scope,
    uses: u64,
    spent: u64,
    bytes_left: u64,
    is_live: bool,
}

impl Model {
    pub fn new(mandates: &[Mandate; PAIR]) -> Self {
        let mut model = Self::default();
        for (session, mandate) in model.sessions.iter_mut().zip(mandates) {
            session.amend(mandate, false);
        }
        model
    }

    pub fn apply(&mut self, operation: &Operation) -> Answer {
        match *operation {
            Operation::Issue { session, terms } => self.passes.push(Pass {
                session,
                terms,
                mandate: self.sessions[session].mandate.clone(),
                epoch: self.sessions[session].epoch,
                is_revoked: false,
                is_expired: false,
                is_admitted: false,
            }),
            Operation::Present { session, pass } => {
                let admitted = self.present(session, pass);
                return admitted.map_or_else(|why| Answer::Refused(why.into()), |()| Answer::Done);
            }
            Operation::Act { session, ref act } => {
                return self.act(session, act).unwrap_or(Answer::Denied);
            }
            Operation::RevokePass { pass } => {
                self.passes[pass].is_revoked = true;
                let session = &mut self.sessions[self.passes[pass].session];
                let rules = session.end(|grant| grant.pass == Some(pass));
                session.revoked_rules.extend(rules);
            }
            Operation::RevokeSession { session } => {
                for pass in self.passes.iter_mut().filter(|pass| pass.session == session) {
                    pass.is_revoked = true;
                }
                self.sessions[session].end(|_| true);
                self.sessions[session].is_distrusted = true;
            }
            Operation::RaiseEpoch { session } => {
                self.sessions[session].end(|_| true);
                self.sessions[session].epoch += 1;
            }
            Operation::Amend { session, ref mandate, reinstate } => {
                self.sessions[session].amend(mandate, reinstate);
            }
            Operation::Expire => {
                for (number, pass) in self.passes.iter_mut().enumerate() {
                    if pass.terms.is_brief {
                        pass.is_expired = true;
                        self.sessions[pass.session].end(|grant| grant.pass == Some(number));
                    }
                }
            }
            Operation::Crash | Operation::Stop | Operation::Restart => {}
        }
        Answer::Done
    }

    /// The first rule that refuses gives the reason.
    fn present(&mut self, by: usize, number: usize) -> Result<(), &'static str> {
        let (pass, session) = (&mut self.passes[number], &mut self.sessions[by]);
        let refuse = |is_so: bool, reason| if is_so { Err(reason) } else { Ok(()) };
        refuse(pass.session != by, "ACTOR_NOT_AUTHORIZED")?;
        refuse(pass.is_revoked, "PASS_REVOKED")?;
        refuse(pass.is_expired, "PASS_EXPIRED")?;
        refuse(pass.is_admitted, "NONCE_REPLAYED")?;
        let Terms { scope, uses, bytes, .. } = pass.terms;
        let rule = scope.and_wider().into_iter().find(|rule| session.mandate.contains_key(rule));
        let rule = rule.ok_or("NOT_ALLOWED")?;
        let uses = uses.min(session.uses_left(rule));
        refuse(uses == 0, "BUDGET_EXHAUSTED")?;
        refuse(pass.mandate != session.mandate, "POLICY_DRIFT")?;
        refuse(pass.epoch != session.epoch, "EPOCH_DRIFT")?;
        pass.is_admitted = true;
        session.admit(Some(number), scope, rule, uses, bytes);
        Ok(())
    }

    /// `None` is a denial.
    fn act(&mut self, session: usize, act: &Act) -> Option<Answer> {
        let session = &mut self.sessions[session];
        match *act {
            Act::Connect(to) => {
                session.connection = None;
                let (grant, arrived) = (session.spend(to)?, self.arrived.entry(to).or_default());
                session.connection = Some((to, arrived.len(), grant));
                arrived.push(String::new());
            }
            Act::Send(ref text) => {
                let (to, place, grant) = session.connection.expect("a connection is held");
                let grant = Some(&mut session.grants[grant]).filter(|grant| grant.is_live)?;
                if grant.charge(text).is_none() {
                    session.connection = None;
                    return Some(Answer::Dropped);
                }
                self.arrived.entry(to).or_default()[place] += text;
            }
            Act::Datagram { to, ref text, from_new_socket } => {
                if from_new_socket {
                    session.flows.clear();
                }
                let paid = session.flows.get(&to).filter(|grant| session.grants[**grant].is_live);
                let grant = paid.copied().or_else(|| session.spend(to))?;
                session.flows.insert(to, grant);
                session.grants[grant].charge(text)?;
                self.arrived.entry(to).or_default().push(text.clone());
            }
            Act::Open(file) => session.file = Some(session.spend(file).map(|_| file)?),
            Act::Write => {
                let file = session.file.expect("a file is held");
                session.covering(file).next()?;
                self.arrived.entry(file).or_default().push("p".into());
            }
            Act::Execute(program) => session.spend(program).map(drop)?,
        }
        Some(Answer::Done)
    }
}

impl Session {
    pub fn live_grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| grant.is_live)
    }

    fn amend(&mut self, mandate: &Mandate, reinstate: bool) {
        self.end(|_| true);
        self.mandate = mandate.clone();
        if reinstate {
            self.revoked_rules.clear();
            self.is_distrusted = false;
        }
        for (&scope, rule) in mandate {
            let is_withheld = self.is_distrusted || self.revoked_rules.contains(&scope);
            if let (false, uses @ 1..) = (rule.on_request || is_withheld, self.uses_left(scope)) {
                self.admit(None, scope, scope, uses, None);
            }
        }
    }

    fn admit(
        &mut self,
        pass: Option<usize>,
        scope: Scope,
        rule: Scope,
        uses: u64,
        bytes: Option<u64>,
    ) {
        let bytes_left = bytes.unwrap_or(u64::MAX);
        self.grants.push(Grant { pass, scope, rule, uses, spent: 0, bytes_left, is_live: true });
    }

    /// A live grant holds its whole share of a rule's budget, and an ended one what it spent.
    fn uses_left(&self, rule: Scope) -> u64 {
        let Some(budget) = self.mandate[&rule].uses else { return u64::MAX };
        let draws = self.grants.iter().filter(|grant| grant.rule == rule);
        let drawn = draws.map(|grant| if grant.is_live { grant.uses } else { grant.spent });
        budget.saturating_sub(drawn.sum())
    }

    /// Returns the rules of the grants that it ended.
    fn end(&mut self, is_ended: impl Fn(&Grant) -> bool) -> Vec<Scope> {
        let ending = self.grants.iter_mut().filter(|grant| grant.is_live && is_ended(grant));
        let end = |grant: &mut Grant| {
            grant.is_live = false;
            grant.rule
        };
        ending.map(end).collect()
    }

    /// The live grants for a target in the order in which they pay: narrowest, then newest.
    fn covering(&self, target: Target) -> impl Iterator<Item = usize> {
        Scope::One(target).and_wider().into_iter().flat_map(move |scope| {
            let covers = move |grant: &Grant| grant.is_live && grant.scope == scope;
            (0..self.grants.len()).rev().filter(move |index| covers(&self.grants[*index]))
        })
    }

    fn spend(&mut self, target: Target) -> Option<usize> {
        let can_pay = |grant: &Grant| grant.spent < grant.uses && grant.bytes_left > 0;
        let index = self.covering(target).find(|index| can_pay(&self.grants[*index]))?;
        self.grants[index].spent += 1;
        self.commits.push((target.0, self.grants[index].pass));
        Some(index)
    }
}

impl Grant {
    /// All of the bytes, or none.
    fn charge(&mut self, text: &str) -> Option<()> {
        self.bytes_left = self.bytes_left.checked_sub(text.len() as u64)?;
        Some(())
    }
}
