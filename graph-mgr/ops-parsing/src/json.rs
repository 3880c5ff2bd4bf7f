//! From an Example in protobuf's JSON to its binary form.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use rondel_formats::wire::{Number, Writer};
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, quoted};
use serde_json::Value;

use crate::column::KINDS;

pub fn define(ops: &mut Registry) {
    ops.define("DecodeJSONExample(json_examples: string) -> (binary_examples: string)", |_| {
        single(|context| {
            strings::map(context.input(0), |json, out| {
                let example =
                    serde_json::from_slice(json).ok().and_then(|example| encode(&example));
                let invalid = || status!(InvalidArgument, "{} is no Example in JSON", quoted(json));
                out.extend(example.ok_or_else(invalid)?);
                Ok(())
            })
        })
    });
}

fn encode(example: &Value) -> Option<Vec<u8>> {
    let mut writer = Writer::default();
    if let Some(features) = only_field(example, "features")? {
        writer.message(1, |writer| {
            let Some(map) = only_field(features, "feature")? else { return Some(()) };
            map.as_object()?.iter().try_for_each(|(key, feature)| {
                writer.message(1, |entry| {
                    entry.bytes(1, key);
                    entry.message(2, |writer| encode_feature(writer, feature))
                })
            })
        })?;
    }
    Some(writer.finish())
}

/// The value of an object's field, if it has no others.
fn only_field<'a>(object: &'a Value, name: &str) -> Option<Option<&'a Value>> {
    object.as_object()?.keys().all(|key| key == name).then(|| object.get(name))
}

fn encode_feature(writer: &mut Writer, feature: &Value) -> Option<()> {
    for (kind, list) in feature.as_object()? {
        let position = KINDS.iter().position(|(name, _)| *name == kind.replace("_l", "L"))?;
        let values = only_field(list, "value")?
            .map_or(Some(&[][..]), |it| it.as_array().map(Vec::as_slice))?;
        writer.message(position as u32 + 1, |writer| {
            for value in values {
                // Numbers may be quoted.
                let text = value.as_str().map_or_else(|| value.to_string(), String::from);
                match KINDS[position].1 {
                    DType::String => {
                        let text = value.as_str()?.replace('-', "+").replace('_', "/");
                        writer.bytes(
                            1,
                            BASE64_STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok()?,
                        );
                    }
                    DType::F32 => writer.number(
                        1,
                        Number::Fixed32,
                        text.parse::<f32>().ok()?.to_bits().into(),
                    ),
                    _ => writer.int(1, text.parse::<i64>().ok()?),
                }
            }
            Some(())
        })?;
    }
    Some(())
}
