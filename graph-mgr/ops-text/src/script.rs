//! The scripts of code points.

use std::collections::HashMap;

use rondel_ops::support::prelude::*;
use unicode_script::{Script, UnicodeScript};

/// The codes of ISO 15924, in the order of ICU's numbers for them. A dash has no code points.
const SCRIPTS: &str = "\
    Zyyy Zinh Arab Armn Beng Bopo Cher Copt Cyrl Dsrt Deva Ethi Geor Goth Grek Gujr Guru Hani \
    Hang Hebr Hira Knda Kana Khmr Laoo Latn Mlym Mong Mymr Ogam Ital Orya Runr Sinh Syrc Taml \
    Telu Thaa Thai Tibt Cans Yiii Tglg Hano Buhd Tagb Brai Cprt Limb Linb Osma Shaw Tale Ugar - \
    Bugi Glag Khar Sylo Talu Tfng Xpeo Bali Batk - Brah Cham - - - - Egyp - - - Hmng Hung - Java \
    Kali - - Lepc Lina Mand - Mero Nkoo Orkh Perm Phag Phnx Plrd - - - - - - Vaii - Xsux - Zzzz \
    Cari - Lana Lyci Lydi Olck Rjng Saur Sgnw Sund - Mtei Armi Avst Cakm - Kthi Mani Phli Phlp - \
    Prti Samr Tavt - - Bamu Lisu - Sarb Bass Dupl Elba Gran - - Mend Merc Narb Nbat Palm Sind \
    Wara - - Mroo Nshu Shrd Sora Takr Tang - Hluw Khoj Tirh Aghb Mahj Ahom Hatr Modi Mult Pauc \
    Sidd Adlm Bhks Marc Newa Osge - - - Gonm Soyo Zanb Dogr Gong Maka Medf Rohg Sogd Sogo Elym \
    Hmnp Nand Wcho Chrs Diak Kits Yezi Cpmn Ougr Tnsa Toto Vith Kawi Nagm - Gara Gukh Krai Onao \
    Sunu Todr Tutg";

pub fn define(ops: &mut Registry) {
    ops.define("UnicodeScript(input: int32) -> (output: int32)", |_| {
        let numbers: HashMap<&str, i32> = SCRIPTS.split(' ').zip(0..).collect();
        single(move |context| {
            let number = |&point: &i32| {
                let Ok(point @ ..=0x10_ffff) = u32::try_from(point) else { return -1 };
                let script = char::from_u32(point).map_or(Script::Unknown, |it| it.script());
                *numbers.get(script.short_name()).unwrap_or(&numbers["Zzzz"])
            };
            let points = context.input(0);
            let scripts = Vec::from_iter(points.as_slice()?.iter().map(number));
            values::tensor(context, points.shape(), &scripts)
        })
    });
}
