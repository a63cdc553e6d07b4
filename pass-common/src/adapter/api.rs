//! JSON and form-encoded APIs, by a declaration of which fields mean what.

use rust_decimal::Decimal;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Decoded, action, argument_name};
use crate::{
    fields::is_alias,
    http::{Line, Request, UrlPath},
    spelling::{List, fold, parse_amount, text_of},
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    #[serde(rename = "route")]
    routes: Vec<Route>,
}

/// A fact is `$.a.b` for a field of the body or the query, `$1` for the path's first `*`, or else
/// the text itself.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Route {
    request: Endpoint,
    action: String,
    asset: Option<String>,
    value: Option<String>,
    quantity: Option<String>,
    unit: Option<String>,
    /// 2 where the value is in cents.
    #[serde(default)]
    decimals: u8,
    /// Further fields that a mandate may constrain, require or record.
    #[serde(default)]
    arguments: List<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Endpoint {
    method: String,
    path: UrlPath,
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (method, path) = text
            .trim()
            .split_once(' ')
            .ok_or("write a method and a path, as in \"POST /v1/refunds\"")?;
        Ok(Self { method: method.to_ascii_uppercase(), path: UrlPath::pattern(path.trim())? })
    }
}

impl Api {
    pub fn claims(&self, line: &Line) -> bool {
        self.routes.iter().any(|Route { request, .. }| {
            line.may_run_as(&request.method) && request.path.catches(&line.path)
        })
    }

    pub fn decode(&self, request: &Request, venue: &str) -> Result<Decoded, String> {
        let line = &request.line;
        // The first route that the server might mean, so that no spelling reaches a later, laxer one.
        let route = self.routes.iter().find(|Route { request, .. }| {
            request.method == line.method && request.path.catches(&line.path)
        });
        let route = route.filter(|route| route.request.path.covers(&line.path));
        let route = route.ok_or_else(|| {
            format!("the adapter {venue:?} has no route for this method and path")
        })?;
        let (body, query) = (request.members()?, request.query_members()?);
        let fact = |source: &str| match (
            source.strip_prefix("$."),
            source.strip_prefix('$').and_then(|n| n.parse::<usize>().ok()),
        ) {
            (Some(field), _) => match (find(body, field)?, find(&query, field)?) {
                (Some(_), Some(_)) => Err(format!("{field} is in both the query and the body")),
                (one, other) => Ok(one.or(other).cloned()),
            },
            (_, Some(number)) => Ok(route
                .request
                .path
                .captures(&line.path)
                .nth(number.wrapping_sub(1))
                .map(Value::from)),
            _ => Ok(Some(source.into())),
        };
        let optional = |source: &Option<String>| source.as_deref().map_or(Ok(None), fact);
        let required =
            |source: &str| fact(source)?.ok_or_else(|| format!("the request lacks {source}"));
        let amount = |source, decimals: u8| {
            let Some(given) = optional(source)? else { return Ok(None) };
            // In text, many servers stop at the first letter, and read 9999e-4 as 9999.
            let is_plain = |text: &str| text.bytes().all(|b| b.is_ascii_digit() || b == b'.');
            let amount =
                parse_amount(&text_of(&given)).ok().filter(|_| given.as_str().is_none_or(is_plain));
            let scaled = amount.and_then(|amount| {
                Decimal::try_from_i128_with_scale(
                    amount.mantissa(),
                    amount.scale() + u32::from(decimals),
                )
                .ok()
            });
            scaled
                .map(|amount| Some(amount.normalize().to_string()))
                .ok_or("an amount is not a plain number from 0 up".to_owned())
        };

        let (unit, mut arguments) = (optional(&route.unit)?, Map::new());
        for field in route.arguments.iter().map(|field| field.trim_start_matches("$.")) {
            arguments
                .extend(fact(&format!("$.{field}"))?.map(|value| (argument_name(field), value)));
        }
        let name = required(&route.action)?;
        let derived = json!({
            "action": name.as_str().ok_or("the action's name is not text")?,
            "asset": route.asset.as_deref().map(required).transpose()?,
            // An amount in no stated unit is as good as none, and so goes to review.
            "value": amount(&route.value, route.decimals)?.filter(|_| unit.is_some() == route.unit.is_some()),
            "quantity": amount(&route.quantity, 0)?,
            "unit": unit,
            "venue": venue,
            "arguments": (!arguments.is_empty()).then_some(arguments),
            // An approval is for this request, and not for any with the same facts.
            "request": line.target(),
            "query_sha256": line.query.digest(),
            "body_sha256": request.body_digest(),
        });
        Ok(Decoded { actions: vec![action(derived)?], lists_tools: false })
    }
}

/// Follows a dotted path. Refuses a member that a server could take for one on the way.
fn find<'a>(members: &'a Map<String, Value>, path: &str) -> Result<Option<&'a Value>, String> {
    let (name, rest) =
        path.split_once('.').filter(|_| !members.contains_key(path)).unwrap_or((path, ""));
    // A dot may be part of a name, so each start of the path could be the one that a server follows.
    let starts = path.match_indices('.').map(|(end, _)| &path[..end]).chain([path]);
    let starts: Vec<_> = starts.map(fold).collect();
    if members.keys().any(|key| key != name && starts.iter().any(|start| is_alias(key, start))) {
        return Err(format!("the request spells {name} in another way too"));
    }
    match members.get(name) {
        None | Some(Value::Null) => Ok(None),
        Some(value) if rest.is_empty() => Ok(Some(value)),
        Some(Value::Object(inner)) => find(inner, rest),
        Some(_) => Err(format!("{name} is not an object")),
    }
}
