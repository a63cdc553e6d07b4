//! The slow lane: opening review items, and recording what approvers decide.

use anyhow::{Context as _, Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use pass_common::{
    abi::Handle,
    action::Action,
    decision::{self, Question},
    reason::{Reason, Refusal},
    record::Record,
    review::{Approval, Decision, Item, Review, Ruling, Status},
    state::Session,
    statement::{PublicKey, Statement},
    verifier::Trust,
};

use super::{Effect, Engine, Notice};
use crate::{
    protocol::{ListReviews, ReviewView, Ruled},
    sys,
};

/// Items that one session may have waiting.
const MAX_OPEN: usize = 100;

impl Engine {
    /// Opens an item, or joins the one for the same action and reason. `None` if there is no room.
    pub(super) fn open_review(
        &mut self,
        handle: Handle,
        action: &Action,
        refusal: &Refusal,
    ) -> Option<String> {
        let (session, now) =
            (self.state.sessions.get(&handle).filter(|session| session.open)?, Timestamp::now());
        // A denied item stays until it expires, so that a retry does not ask the person again.
        let pending = || {
            session.reviews.values().filter(|review| {
                now < review.item.expires_at && review.status(now) != Status::Approved
            })
        };
        if let Some(same) = pending()
            .find(|review| review.item.reason == refusal.reason && review.item.action == *action)
        {
            return Some(same.item.id.clone());
        }
        if pending().count() >= MAX_OPEN || !self.log.has_room() {
            return None;
        }
        let id = format!("rv_{:012x}", u64::from_ne_bytes(sys::random()) >> 16);
        let (approvals, expires_at) = (session.approvals_needed(), now + self.config.review_ttl.0);
        let item =
            Item::new(id, session.id.clone(), action.clone(), refusal, approvals, expires_at);
        for url in self.config.webhooks.iter().map(|webhook| webhook.url.clone()) {
            let notice =
                Statement::sign(&item, &self.key).map(|signed| Notice::Review { url, signed });
            self.effects.extend(notice.map(Effect::Notify));
        }
        let id = item.id.clone();
        self.record(Record::Review(Box::new(item)));
        Some(id)
    }

    pub(super) fn keep_preview(&mut self, id: &str, preview: String) {
        if self.previews.len().is_multiple_of(1024) {
            let reviews = self.state.sessions.values().flat_map(|session| session.reviews.keys());
            self.previews = reviews.filter_map(|id| self.previews.remove_entry(id)).collect();
        }
        self.previews.extend((!preview.is_empty()).then(|| (id.into(), preview)));
    }

    /// Opens an item for what the kernel denied, if the mandate would have a person decide it.
    pub(super) fn review_denial(
        &mut self,
        handle: Handle,
        action: &Action,
        is_protected: bool,
    ) -> Option<String> {
        let session = self.state.sessions.get(&handle)?;
        let question =
            Question { action, is_indirect: is_protected, review: None, now: sys::now() };
        let refusal =
            decision::referral(session, decision::preflight(&self.state, session, &question))?;
        self.open_review(handle, action, &refusal)
    }

    /// The open items. Anyone but root shows a fresh request that an approver's key has signed.
    pub fn list_reviews(&mut self, signed: Option<Statement>) -> Result<Vec<ReviewView>> {
        let now = Timestamp::now();
        if let Some(signed) = signed {
            self.reload_config();
            let (ListReviews { time }, _) = self.verifier.borrow().open(&signed, may_rule, now)?;
            ensure!(
                now.duration_since(time).abs() < SignedDuration::from_mins(1),
                "the request was signed at {time}; sign a new one"
            );
        }
        self.drain_rings();
        let all = self.state.sessions.values().flat_map(|session| {
            session.reviews.values().map(move |review| view(session, review, now))
        });
        let mut open: Vec<_> = all.filter(|review| review.status == Status::Open).collect();
        open.iter_mut()
            .for_each(|review| review.preview = self.previews.get(&review.item.id).cloned());
        open.sort_by_key(|review| review.item.expires_at);
        Ok(open)
    }

    pub fn show_review(&self, name: &str, id: &str) -> Result<ReviewView> {
        let (_, session) = self.session_named(name)?;
        let review = session.reviews.get(id).with_context(|| {
            format!("the session has no review {id:?}; it may have lapsed, so ask again")
        })?;
        Ok(view(session, review, Timestamp::now()))
    }

    pub fn check_ruler(&mut self, signed: &Statement) -> Result<()> {
        self.reload_config();
        Ok(self.verifier.borrow().open::<Ruling>(signed, may_rule, Timestamp::now()).map(drop)?)
    }

    /// Ruling a second time with the same key is harmless, and counts once.
    pub fn rule(&mut self, ruled: Ruled) -> Result<ReviewView> {
        self.reload_config();
        self.require_room()?;
        let (signed, account) = match ruled {
            Ruled::Signed(signed) => (signed, "root".into()),
            Ruled::ByAccount(name, ruling) => (Statement::sign(&ruling, &self.key)?, name),
        };
        let (verifier, now) = (self.verifier.borrow().clone(), Timestamp::now());
        let (ruling, issuer): (Ruling, _) = verifier.open(&signed, may_rule, now)?;
        let id = ruling.review_id.clone();
        let (handle, review) = self.state.review(&id).with_context(|| {
            format!("there is no review {id:?}; `pass-agent review list` shows them")
        })?;
        Reason::ActionMismatch.when(
            ruling.action_hash != review.item.action_hash,
            || "the ruling is for another action than the review",
        )?;

        match review.status(now) {
            Status::Open
                if review.item.needs_verifier
                    || issuer.trust.approvals
                    || ruling.decision == Decision::Deny => {}
            Status::Open => bail!("the key is a verifier's, and this review needs an approver"),
            over => bail!("the review {id} is {} already", crate::text::word(&over)),
        }
        let approver = if issuer.is_node {
            account
        } else {
            issuer.id.clone().unwrap_or_else(|| signed.key_id.clone())
        };
        let (session, key) = (review.item.session.clone(), PublicKey(issuer.key.to_bytes()));
        self.record(Record::Approval(Box::new(Approval {
            session,
            ruling,
            approver,
            key,
            is_verifier: issuer.trust.verdicts,
            is_only_verifier: !issuer.trust.approvals,
            signed,
        })));
        let session = &self.state.sessions[&handle];
        Ok(view(session, &session.reviews[&id], now))
    }
}

fn may_rule(trust: Trust) -> bool {
    trust.approvals || trust.verdicts
}

fn view(session: &Session, review: &Review, now: Timestamp) -> ReviewView {
    ReviewView {
        item: review.item.clone(),
        session_name: session.opening.name.clone(),
        status: review.status(now),
        approvals: review.approvers.len(),
        preview: None,
    }
}
