"""Whether a molecule is more active than the median of its series, with the NTK of a graph network.

The molecules and their activities are assay CHEMBL2321810 of ChEMBL (CC BY-SA 3.0), and come with RDKit.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from rdkit import Chem, RDConfig
from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import train_test_split

import widelimit as wl

ELEMENTS = ("C", "N", "O", "S", "F", "Cl", "Br")


def graph(molecule):
    """Each atom has its element, its number of neighbours and of hydrogens, and whether it is aromatic."""
    atoms = [
        [
            *(atom.GetSymbol() == element for element in ELEMENTS),
            *(atom.GetDegree() == count for count in range(1, 5)),
            *(atom.GetTotalNumHs() == count for count in range(4)),
            atom.GetIsAromatic(),
        ]
        for atom in molecule.GetAtoms()
    ]
    return wl.Graph(atoms, [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in molecule.GetBonds()])


folder = Path(RDConfig.RDContribDir, "FreeWilson", "data")
table = pd.read_csv(folder / "CHEMBL2321810.smi", sep=" ", names=["smiles", "Name"])
table = table.merge(pd.read_csv(folder / "CHEMBL2321810_act.csv"))
table["molecule"] = table.smiles.map(Chem.MolFromSmiles)
train, test = train_test_split(table, test_size=0.4, random_state=0)
median = train.Act.median()

network = wl.KernelClassifier(wl.Kernel(wl.gnn(3)))
baseline = RidgeClassifierCV(np.logspace(-1, 4, 11))
fingerprint = GetMorganGenerator(radius=2).GetCountFingerprintAsNumPy

for name, model, encode in (("Graph network", network, graph), ("Ridge on Morgan fingerprints", baseline, fingerprint)):
    model.fit([*map(encode, train.molecule)], train.Act > median)
    right = model.predict([*map(encode, test.molecule)]) == (test.Act > median).to_numpy()
    print(f"{name}: {right.mean():.1%} ± {right.std() / np.sqrt(len(right)):.1%} of {len(right)} molecules")
