//! The `SavedModel` message. The field numbers are named in [`crate::text::schema`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use rondel_graph::{GraphDef, TensorName};
use rondel_status::{Code, Result, bail, ensure};
use rondel_tensor::{DType, PartialShape};

use crate::decode::Decoder;
use crate::{Asset, Model, Saver, SignatureDef, TensorInfo, tensor, wire};

/// The signature in which TensorFlow 2 names the init op.
const INIT_SIGNATURE: &str = "__saved_model_init_op";
/// The collections in which TensorFlow 1 does, by precedence.
const INIT_COLLECTIONS: [&str; 2] = ["saved_model_main_op", "legacy_init_op"];

pub(crate) fn decode(message: &[u8], folder: &Path, tags: &[&str]) -> Result<Model> {
    let (meta, tags) = choose(message, tags)?;
    let mut decoder = Decoder::default();
    let mut model = Model::from(decoder.graph(wire::bytes(meta, 2)?)?);
    model.folder = Some(folder.into());
    model.tags = tags.into_iter().map(Into::into).collect();
    for (name, signature) in map(meta, 5)? {
        model.signatures.insert(name.into(), decode_signature(signature, &mut decoder)?);
    }

    let collections = map(meta, 4)?;
    let collection =
        |name, kind| wire::bytes(collections.get(name).copied().unwrap_or_default(), kind);
    let init = model
        .signatures
        .remove(INIT_SIGNATURE)
        .and_then(|mut init| init.outputs.remove(INIT_SIGNATURE));
    let mut inits = Vec::from_iter(init.as_ref().map(|info| info.name.as_str()));
    for name in INIT_COLLECTIONS {
        inits.push(wire::text(collection(name, 1)?, 1)?);
    }
    model.init_op = inits
        .into_iter()
        .find(|name| !name.is_empty())
        .map(|name| TensorName::parse(name).node.into());

    let mut assets: Vec<&[u8]> = wire::repeated(meta, 6).collect::<Result<_>>()?;
    if assets.is_empty() {
        let packed = wire::repeated(collection("saved_model_assets", 5)?, 1);
        assets = packed.map(|any| wire::bytes(any?, 2)).collect::<Result<_>>()?;
    }
    model.assets =
        assets.into_iter().map(|asset| decode_asset(asset, folder)).collect::<Result<_>>()?;

    let saver = wire::bytes(meta, 3)?;
    let name = |field| wire::text(saver, field).map(String::from);
    let saver = Saver { filename_tensor: name(1)?, save_tensor: name(2)?, restore_op: name(3)? };
    if !saver.restore_op.is_empty() {
        let prefix = folder.join("variables/variables");
        let index = folder.join("variables/variables.index");
        model.variables = index.exists().then_some(prefix);
        let complete = model.variables.is_some() || !has_variables(&model.graph);
        ensure!(complete, NotFound, "the model has variables, but {} is missing", index.display());
        model.saver = Some(saver);
    }
    Ok(model)
}

fn has_variables(graph: &GraphDef) -> bool {
    graph.nodes.iter().any(|node| matches!(&*node.op, "VarHandleOp" | "VariableV2" | "Variable"))
}

/// The MetaGraph with the wanted tags, and those tags.
fn choose<'a>(message: &'a [u8], wanted: &[&str]) -> Result<(&'a [u8], BTreeSet<&'a str>)> {
    let mut metas = Vec::new();
    for meta in wire::repeated(message, 2) {
        let meta = meta?;
        let tags =
            wire::repeated(wire::bytes(meta, 1)?, 4).map(|tag| wire::Value::Bytes(tag?).text());
        metas.push((meta, tags.collect::<Result<BTreeSet<_>>>()?));
    }
    ensure!(!metas.is_empty(), DataLoss, "the SavedModel holds no MetaGraph; is it truncated?");
    let sought: BTreeSet<&str> =
        if wanted.is_empty() { ["serve"].into() } else { wanted.iter().copied().collect() };
    let only = (wanted.is_empty() && metas.len() == 1).then_some(0);
    let Some(index) = only.or(metas.iter().position(|meta| meta.1 == sought)) else {
        let show =
            |tags: &BTreeSet<&str>| format!("[{}]", Vec::from_iter(tags.iter().copied()).join(","));
        let present: Vec<_> = metas.iter().map(|meta| show(&meta.1)).collect();
        bail!(
            NotFound,
            "no MetaGraph has the tags {}; those present have {}",
            show(&sought),
            present.join(" and ")
        );
    };
    Ok(metas.swap_remove(index))
}

fn map(message: &[u8], number: u32) -> Result<BTreeMap<&str, &[u8]>> {
    wire::repeated(message, number).map(|entry| wire::entry(entry?)).collect()
}

fn decode_signature(message: &[u8], decoder: &mut Decoder) -> Result<SignatureDef> {
    let infos = |number| -> Result<_> {
        map(message, number)?
            .into_iter()
            .map(|(key, info)| Ok((key.into(), decode_info(info)?)))
            .collect()
    };
    let mut signature =
        SignatureDef { inputs: infos(1)?, outputs: infos(2)?, defaults: BTreeMap::new() };
    for (key, value) in map(message, 4)? {
        match tensor::decode(value, &mut decoder.budget) {
            Err(foreign) if foreign.code() == Code::Unimplemented => {}
            value => drop(signature.defaults.insert(key.into(), value?)),
        }
    }
    Ok(signature)
}

fn decode_info(message: &[u8]) -> Result<TensorInfo> {
    let shape = wire::repeated(message, 3).last().map(|shape| tensor::decode_shape(shape?));
    Ok(TensorInfo {
        name: wire::text(message, 1)?.into(),
        dtype: DType::from_number(wire::int(message, 2)? as i32),
        shape: shape.unwrap_or(Ok(PartialShape::UNKNOWN))?,
    })
}

fn decode_asset(message: &[u8], folder: &Path) -> Result<Asset> {
    let name = wire::text(message, 2)?;
    let inside = Path::new(name)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(inside, PermissionDenied, "the asset {name:?} lies outside the model's folder");
    Ok(Asset {
        tensor: wire::text(wire::bytes(message, 1)?, 1)?.into(),
        path: folder.join("assets").join(name),
    })
}
