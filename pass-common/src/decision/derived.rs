//! The decision on tool actions that an adapter has derived from one message: all commit, or none.

use super::{Now, Question, evaluate::evaluate, request::Denied, resolve::Approved, standing};
use crate::{
    abi::Handle,
    action::Action,
    canonical::Digest,
    reason::{Reason::*, Refusal},
    record::{Charges, Gate, Receipt},
    review::Decision,
    spelling::fold,
    state::{Grant, Session, State},
    tool::ToolAction,
};

/// A receipt for each action. One that has a pass of its own is paid by that, and the others by
/// `adapter`, the grant for the adapter.
pub fn derived(
    state: &State,
    session: &Session,
    adapter: Handle,
    actions: &[ToolAction],
    now: Now,
) -> Result<Vec<Receipt>, Box<Denied>> {
    let mut receipts: Vec<Receipt> = Vec::new();
    for tool in actions {
        let action = Action::Tool(tool.clone());
        let receipt = judge(state, session, tool, &receipts, now)
            .map_err(|refusal| Denied::of(action, refusal))?;
        receipts.push(Receipt { grant: receipt.grant.or(Some(adapter)), ..receipt });
    }
    Ok(receipts)
}

fn judge(
    state: &State,
    session: &Session,
    tool: &ToolAction,
    earlier: &[Receipt],
    now: Now,
) -> Result<Receipt, Refusal> {
    let (action, fingerprint, name) =
        (&Action::Tool(tool.clone()), tool.fingerprint(), tool.name());
    let facts = action.facts()?;
    let mut allowance = standing(state, session, &fingerprint, now)?;
    allowance.earlier =
        earlier.iter().filter_map(|receipt| receipt.charges.as_deref().cloned()).collect();

    let live = |(_, grant): &(Handle, &Grant)| {
        grant.generation == session.generation && now.boot_ns < grant.deadline_boot_ns
    };
    let passes =
        session.tool_grants.iter().map(|handle| (*handle, &state.grants[handle])).filter(live);
    let held = passes.clone().find(|(handle, grant)| {
        grant.lease.action_hash == fingerprint && has_use(state, *handle, grant, earlier)
    });
    let for_session = || {
        let mut reviews = session.reviews.values();
        reviews
            .find(|review| {
                review.item.action_hash == fingerprint && review.decision == Some(Decision::Session)
            })
            .map(|review| &*review.item.id)
    };
    let review = held.and_then(|(_, grant)| grant.lease.review.as_deref()).or_else(for_session);
    let (reviewed, terms) = (
        Approved::by_review(session, review, &fingerprint, now),
        held.and_then(|(_, grant)| grant.lease.tool.as_ref()),
    );
    let approved = Approved {
        count: reviewed.count.max(terms.is_some_and(|terms| terms.is_vouched).into()),
        ..reviewed
    };

    let question = Question { action, is_indirect: false, review, now };
    let mut allowance = evaluate(state, session, &question, facts.as_ref(), approved, allowance)?;
    let is_wanted =
        allowance.on_request && !approved.in_review || allowance.is_unnamed && approved.count == 0;
    let is_rival = |(_, grant): (Handle, &Grant)| {
        let is_same_tool = matches!(&grant.lease.action, Action::Tool(own) if own.name() == name);
        is_same_tool && grant.lease.action_hash != fingerprint && grant.lease.review.is_none()
    };
    if held.is_none() && is_wanted {
        ActionMismatch.when(passes.clone().any(is_rival), || {
            format!("the session's pass for {name:?} is for other arguments")
        })?;
        NoPass.when(
            allowance.on_request,
            || "the mandate wants a pass for this very action; ask for one",
        )?;
    }

    let venue = tool.value()["venue"].as_str().unwrap_or_default().to_owned();
    let seen = session.seen_schemas.get(&Session::schema_key(&venue, &name));
    let bound = terms.and_then(|terms| terms.schema.as_ref());
    if bound.is_some_and(|bound| session.tool_schemas.get(&fold(&name)) != Some(bound)) {
        allowance.doubts.push(
            ToolSchemaDrift.because("the tool's schema has changed since the pass was issued"),
        );
    }
    if !approved.in_review {
        allowance.doubts.extend(schema_doubt(allowance.schema, seen.copied()));
    }
    if held.is_none() && !approved.in_review {
        allowance.doubt_if_revoked(session, fingerprint);
    }
    allowance.first_doubt()?;

    let charges = Charges { shared: terms.and_then(|terms| terms.shared), ..allowance.charges };
    Ok(Receipt {
        grant: held.map(|(handle, _)| handle),
        derived_hash: Some(fingerprint),
        charges: Some(charges.into()),
        recorded: allowance.recorded,
        ..Receipt::new(Gate::Gateway, "call", call_target(tool), Authorized)
    })
}

/// What a receipt says of a derived action.
pub fn call_target(tool: &ToolAction) -> String {
    format!("{} at {}", tool.name(), tool.value()["venue"].as_str().unwrap_or_default())
}

fn has_use(state: &State, handle: Handle, grant: &Grant, earlier: &[Receipt]) -> bool {
    let shared = grant.lease.tool.as_ref().and_then(|terms| terms.shared);
    let draws = |receipt: &&Receipt| {
        receipt.grant == Some(handle)
            || shared.is_some()
                && receipt.charges.as_ref().is_some_and(|charges| charges.shared == shared)
    };
    let drawn = shared.map_or(0, |key| state.total_uses(key));
    (earlier.iter().filter(draws).count() as u64)
        < grant.lease.uses.saturating_sub(drawn.max(grant.uses_spent))
}

/// `seen` is the tool's schema as it was first listed or last accepted, and as it is now.
fn schema_doubt(pinned: Option<Digest>, seen: Option<[Digest; 2]>) -> Option<Refusal> {
    match (pinned, seen) {
        (Some(_), None) => Some(EvidenceMissing.because(
            "the mandate pins the tool's schema, and the client has not listed the tools",
        )),
        (_, Some([first, now])) if pinned.unwrap_or(first) != now => Some(ToolSchemaDrift.because(
            format_args!("the tool's schema is {now}, and not {}", pinned.unwrap_or(first)),
        )),
        _ => None,
    }
}
