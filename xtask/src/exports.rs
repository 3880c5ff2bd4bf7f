//! The check that someone who takes one core crate can name every type of its signatures.
//!
//! It reads rustdoc's JSON. A crate *needs* the types that its exports mention, and those that
//! these mention in turn. It can name a type that it exports, or that a crate does which it exports
//! as a module.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::layers;
use crate::shell::{Run, cargo, target};

const CORE_CRATES: [&str; 8] = [
    "rondel_refmap",
    "rondel_rendezvous",
    "rondel_device",
    "rondel_ring",
    "rondel_collectives",
    "rondel_graph_mgr",
    "rondel_outfeed",
    "rondel_eager_ctx",
];

/// An item, by the crate that defines it and its name.
type Name = (String, String);

#[derive(Default)]
struct Api {
    exports: BTreeSet<Name>,
    /// The crates that it exports as modules.
    modules: Vec<String>,
    /// For each of its own items, the types in its signatures.
    mentions: BTreeMap<Name, BTreeSet<Name>>,
}

pub fn check() -> Result<()> {
    let apis = read_all()?;
    let mut missing = Vec::new();
    for core in CORE_CRATES {
        let nameable = nameable(core, &apis);
        for (home, name) in needed(core, &apis).difference(&nameable) {
            missing.push(format!("{core} does not export {home}::{name}"));
        }
    }
    ensure!(missing.is_empty(), "{}", missing.join("\n"));
    eprintln!("Each core crate exports the types of its signatures.");
    Ok(())
}

fn nameable(name: &str, apis: &BTreeMap<String, Api>) -> BTreeSet<Name> {
    let mut names = apis[name].exports.clone();
    for module in &apis[name].modules {
        names.extend(nameable(module, apis));
    }
    names
}

fn needed(name: &str, apis: &BTreeMap<String, Api>) -> BTreeSet<Name> {
    let mut needed = BTreeSet::new();
    let mut stack = Vec::from_iter(&apis[name].exports);
    while let Some(item) = stack.pop() {
        if needed.insert(item.clone())
            && let Some(mentions) = apis.get(&item.0).and_then(|api| api.mentions.get(item))
        {
            stack.extend(mentions);
        }
    }
    needed
}

fn read_all() -> Result<BTreeMap<String, Api>> {
    // The format is not stable, so it must be asked for as on a nightly compiler.
    let folder = target().join("exports");
    let mut rustdoc = cargo(["doc", "--no-deps", "--lib", "--target-dir"]);
    rustdoc.arg(&folder).env("RUSTC_BOOTSTRAP", "1");
    rustdoc.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json --cap-lints allow");
    let mut names = Vec::new();
    for package in layers::crates()? {
        if is_used_by_a_core_crate(&package.name)? {
            rustdoc.args(["--package", &package.name]);
            names.push(package.name.replace('-', "_"));
        }
    }
    rustdoc.read()?;

    let mut apis = BTreeMap::new();
    for name in names {
        let text = std::fs::read_to_string(folder.join(format!("doc/{name}.json")))?;
        let api = Docs(serde_json::from_str(&text)?).api();
        apis.insert(name, api.context("rustdoc's format has changed")?);
    }
    Ok(apis)
}

fn is_used_by_a_core_crate(package: &str) -> Result<bool> {
    let users = cargo([
        "tree",
        "--workspace",
        "--edges",
        "normal",
        "--prefix",
        "none",
        "--invert",
        package,
    ])
    .read()?;
    let mut users = users.lines().filter_map(|line| line.split(' ').next());
    Ok(users.any(|user| CORE_CRATES.contains(&&*user.replace('-', "_"))))
}

/// rustdoc's JSON for one crate.
struct Docs(Value);

impl Docs {
    fn api(&self) -> Option<Api> {
        let mut api = Api::default();
        for id in self.item(&self.0["root"])["inner"]["module"]["items"].as_array()? {
            let target = self.item(id)["inner"].get("use").map_or(id, |import| &import["id"]);
            match self.name(target) {
                Some((home, name)) if home == name => api.modules.push(home),
                Some(name) => _ = api.exports.insert(name),
                None => {}
            }
        }
        for item in self.0["index"].as_object()?.values() {
            if let Some(name) = self.name(&item["id"]) {
                self.add_mentions(&item["inner"], api.mentions.entry(name).or_default());
            }
        }
        Some(api)
    }

    fn item(&self, id: &Value) -> &Value {
        &self.0["index"][id.to_string()]
    }

    /// The name of an item of ours, or of one of `half`'s element types.
    fn name(&self, id: &Value) -> Option<Name> {
        let entry = &self.0["paths"][id.to_string()];
        let path = entry["path"].as_array()?;
        let home = path.first()?.as_str()?;
        let name = path.last()?.as_str()?;
        let counts = home.starts_with("rondel_") || home == "half";
        // Nobody is meant to name the supertrait that seals another.
        (counts && entry["kind"] != "variant" && name != "Sealed")
            .then(|| (home.into(), name.into()))
    }

    /// Walks an item with its fields, variants, impls and their methods.
    fn add_mentions(&self, value: &Value, mentions: &mut BTreeSet<Name>) {
        if let Some(values) = value.as_array() {
            for value in values {
                self.add_mentions(value, mentions);
            }
        }
        let Some(fields) = value.as_object() else { return };
        if !value["blanket_impl"].is_null() || value["is_synthetic"] == true {
            return;
        }
        // A trait's impl on a type needs no more names than the trait does.
        let is_trait_impl = fields.contains_key("for") && !value["trait"].is_null();
        if is_trait_impl {
            return;
        }
        if fields.contains_key("path") {
            mentions.extend(self.name(&value["id"]));
        }
        for (key, field) in fields {
            match (&**key, field) {
                ("impls" | "items" | "fields" | "variants" | "tuple", Value::Array(members)) => {
                    for member in members {
                        let inner =
                            if member.is_number() { &self.item(member)["inner"] } else { member };
                        self.add_mentions(inner, mentions);
                    }
                }
                _ => self.add_mentions(field, mentions),
            }
        }
    }
}
